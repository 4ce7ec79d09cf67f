# Each value is the flag of `podwire manifest` that has its name. An empty one leaves the daemons' default.

# By default, the image that `cargo xtask dist` builds: localhost/podwire, tagged with the chart's appVersion.
image: ""
# Also run the controller, which gives each node a range.
allocateNodeCidrs: false
# Remove podwire from every node instead of running it. Wait for the rollout, then uninstall the release.
uninstall: false

# The pods' range, or one of each family with a comma between. With allocateNodeCidrs the default is 10.244.0.0/16.
clusterCidr: ""
# The Services' range, for the controller and for Windows nodes.
serviceClusterIpRange: ""
# The API server's URL, for a cluster whose nodes cannot reach the Service `kubernetes`.
apiServer: ""
# Where the agent serves /metrics and its probes. The controller takes the next port. "0" turns all of it off.
metricsBindAddress: 127.0.0.1:9620
logFormat: ""
logLevel: ""

agent:
  cniBinDir: ""
  cniConfDir: ""
  # How many agents an update replaces at a time. Any that are not ready count against it.
  maxUnavailable: 25%
  # Other flags of `podwire agent`, such as [--backend=vxlan, --mtu=1400].
  flags: []

controller:
  # By default 2, or 1 with --leader-elect=false.
  replicas: null
  leaderElectResourceName: ""
  leaderElectResourceNamespace: ""
  # Other flags of `podwire controller`, such as [--node-cidr-mask-size=25] or
  # [--cloud-provider=gce, --cidr-allocator-type=IPAMFromCluster].
  flags: []

windows:
  # Also serve Windows nodes. That needs apiServer, serviceClusterIpRange, and clusterCidr or allocateNodeCidrs.
  enabled: false
  # By default, the image that `cargo xtask dist --windows` builds.
  image: ""
  # Their own --cni-bin-dir, --cni-conf-dir, --hns-network and --interface. They share the other flags of `agent`.
  flags: []

monitoring:
  # A PodMonitor for the Prometheus Operator. It needs metricsBindAddress: ":9620".
  podMonitor: false
  # A PrometheusRule with the alerts of monitoring/alerts.yaml.
  alerts: false
  # A ConfigMap with monitoring/dashboard.json, labelled for Grafana's sidecar.
  dashboard: false
  # More labels for those three, such as the one by which your Prometheus selects them.
  labels: {}
  # Where the alerts' links find the directory docs.
  manualUrl: docs
