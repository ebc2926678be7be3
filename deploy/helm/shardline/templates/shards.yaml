{{- $name := print (include "shardline.name" .) "-shard" }}
{{- $role := list . "shard" }}
{{- $volume := .Values.modelVolume }}
{{- $ownsModels := and $volume.persistent (not $volume.existingClaim) }}
# A StatefulSet gives each pod its own claims, and frees a pod's GPUs before it makes the next.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "shardline.labels" $role | nindent 4 }}
spec:
  replicas: {{ .Values.shard.replicas }}
  serviceName: {{ $name }}
  # Pods start together. An update still replaces one at a time.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "shardline.selector" $role | nindent 6 }}
  template: {{- include "shardline.shardPod" (list . (include "shardline.generation" .)) | nindent 4 }}
  {{- if or $ownsModels .Values.kvOffload.diskGb }}
  volumeClaimTemplates:
    {{- if $ownsModels }}
    {{- include "shardline.claim" (list "models" $volume.size $volume.storageClass) | nindent 4 }}
    {{- end }}
    {{- with .Values.kvOffload.diskGb }}
    {{- /* A tenth more, for the file system's own use. */}}
    {{- $size := mulf . 1.1 | ceil | int }}
    {{- include "shardline.claim" (list "kv" (print $size "Gi") $.Values.kvOffload.storageClass) | nindent 4 }}
    {{- end }}
  {{- end }}
---
# One DNS name for all the shards. A pod is not ready until a router has found it here.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "shardline.labels" $role | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "shardline.selector" $role | nindent 4 }}
  ports:
    {{- range $rank, $port := include "shardline.shardPorts" . | splitList " " }}
    - { name: rank-{{ $rank }}, port: {{ $port }} }
    {{- end }}
