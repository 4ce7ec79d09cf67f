{{- if .Values.controller.installClusterCidrCrd }}
{{- $definition := .Files.Get "objects/clustercidr-crd.yaml" | fromYaml }}
{{- /* Deleting the definition would delete every pool. */}}
{{- $_ := merge $definition (dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep"))) }}
{{ toYaml $definition }}
{{- end }}
