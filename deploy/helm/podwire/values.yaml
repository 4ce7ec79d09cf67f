# A value that is named as a flag of `podwire manifest` is that flag. An empty one leaves the daemons' default.

# A whole name, or a map of repository, tag and digest. By default localhost/podwire, tagged with the appVersion.
image: null
imagePullPolicy: IfNotPresent
imagePullSecrets: []
# Where the pods run. By default, the release's namespace.
namespace: ""

# These are for all pods. `agent`, `controller` and `windows` take the same keys for their own. What is empty leaves
# podwire's default: agents run on every node, and each pod requests 10m of CPU and 32Mi, with no limits.
resources: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}
extraEnv: []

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
  # auto, vxlan, direct or none.
  backend: ""
  mtu: null
  # Serve Services, in place of kube-proxy. This needs apiServer.
  services: false
  nodeportAddresses: ""
  # none or wireguard.
  encryption: ""
  wireguardPort: null
  # auto or off.
  fastPath: ""
  # network-policy, multitenant or flat.
  isolation: ""
  policyAudit: false
  # Other flags of `podwire agent`, such as [--vxlan-port=8472].
  flags: []

controller:
  # By default 2, or 1 with --leader-elect=false.
  replicas: null
  # Define the kind ClusterCIDR, for more pools of node ranges. Uninstalling keeps it.
  installClusterCidrCrd: false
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
