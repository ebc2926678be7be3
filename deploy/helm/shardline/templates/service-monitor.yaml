{{- if .Values.serviceMonitor.enabled }}
{{- $role := list . "router" }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "shardline.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (include "shardline.labels" $role | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "shardline.selector" $role | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if .Values.secrets.metricsKey.name }}
      authorization:
        credentials: {{ toJson .Values.secrets.metricsKey }}
      {{- end }}
{{- end }}
