{{- /* This renders nothing. It refuses a flag that its daemon does not have, and a value that a flag does not take. */}}
{{- $known := .Files.Get "flags.yaml" | fromYaml }}
{{- $choices := dict "backend" "auto|vxlan|direct|none" "encryption" "none|wireguard" "fast-path" "auto|off" }}
{{- $_ := set $choices "isolation" "network-policy|multitenant|flat" }}
{{- range $daemon, $names := $known }}
  {{- range (get $.Values $daemon).flags }}
    {{- $name := regexFind "^[^=]*" . | trimPrefix "--" }}
    {{- if not (has $name $names) }}
      {{- fail (printf "%s.flags: there is no flag --%s; see `podwire %s --help`" $daemon $name $daemon) }}
    {{- else if and (hasKey $choices $name) (not (regexMatch (printf "^[^=]*=(%s)$" (get $choices $name)) .)) }}
      {{- fail (printf "%s.flags: write --%s=%s" $daemon $name (get $choices $name)) }}
    {{- end }}
  {{- end }}
{{- end }}
