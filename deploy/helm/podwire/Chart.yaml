apiVersion: v2
name: podwire
description: The whole pod network of a Kubernetes cluster in two small programs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
