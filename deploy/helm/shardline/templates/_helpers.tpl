{{/* Short enough that a StatefulSet's revision label still fits in 63 characters. */}}
{{- define "shardline.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (regexMatch "^[a-z].*shardline|^shardline" $name) }}{{ $name = print "shardline-" $name }}{{ end -}}
{{- if gt (len $name) 45 }}{{ $name = print (trunc 38 $name) "-" (sha256sum $name | trunc 6) }}{{ end -}}
{{- $name -}}
{{- end }}

{{/* The templates that take a list take the root, and then "router" or "shard". */}}
{{- define "shardline.selector" -}}
app.kubernetes.io/name: shardline
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "shardline.labels" -}}
{{- $root := first . -}}
{{ include "shardline.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{- define "shardline.podMetadata" -}}
{{- $own := get (first .).Values (last .) -}}
labels: {{- merge (include "shardline.selector" . | fromYaml) $own.podLabels | toYaml | nindent 2 }}
{{- with $own.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* What the pods of routers and shards have in common. */}}
{{- define "shardline.podSettings" -}}
{{- $values := (first .).Values -}}
{{- $own := get $values (last .) -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{- toYaml $values.podSecurityContext | nindent 2 }}
{{- with $values.image.pullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
{{- with get $own $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- if not $own.topologySpreadConstraints }}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "shardline.selector" . | nindent 8 }}
{{- end }}
{{- end }}

{{- define "shardline.containerSettings" -}}
{{- $root := first . -}}
{{- $image := get $root.Values.image (last .) -}}
name: {{ last . }}
image: {{ contains "@" $image | ternary $image (print $image ":" ($root.Values.image.tag | default $root.Chart.AppVersion)) | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext: {{- toYaml $root.Values.securityContext | nindent 2 }}
{{- end }}

{{- define "shardline.commonArgs" -}}
- {{ print "--model-id=" .Values.model.id | quote }}
{{- with .Values.model.revision }}
- {{ print "--revision=" . | quote }}
{{- end }}
- --json-output
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{/* Takes the root, and the generation. */}}
{{- define "shardline.commonEnv" -}}
{{- $root := first . -}}
{{- $secrets := $root.Values.secrets -}}
# The root file system is read-only.
- { name: HOME, value: /tmp }
- name: RELEASE_SECRET
  valueFrom:
    secretKeyRef:
      name: {{ $secrets.shard.name | default (include "shardline.name" $root) | quote }}
      key: {{ quote $secrets.shard.key }}
- { name: SHARDLINE_SHARD_SECRET, value: "{{ last . }}-$(RELEASE_SECRET)" }
{{- if $secrets.hfToken.name }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {{ toJson $secrets.hfToken }}
{{- end }}
{{- end }}

{{/* The secret that the chart made at the first install, in base64. */}}
{{- define "shardline.generatedSecret" -}}
{{- if not (hasKey . "generatedSecret") -}}
{{- $found := lookup "v1" "Secret" .Release.Namespace (include "shardline.name" .) -}}
{{- $_ := set . "generatedSecret" (dig "data" .Values.secrets.shard.key (randAlphaNum 48 | b64enc) $found) -}}
{{- end -}}
{{- .generatedSecret -}}
{{- end }}

{{/*
A digest of the shards' pods, which begins the secret of both routers and shards. So whatever replaces
the shards replaces the routers in step with them, and no router ever takes a shard of another
generation, which may have other weights or speak another protocol.
*/}}
{{- define "shardline.generation" -}}
{{- $secret := .Values.secrets.shard.name | default (include "shardline.generatedSecret" .) -}}
{{- include "shardline.shardPod" (list . "") | fromYaml | toJson | print $secret | sha256sum | trunc 12 -}}
{{- end }}

{{/* The ports of a pod's shards, by rank. */}}
{{- define "shardline.shardPorts" -}}
{{- untilStep 9000 (add 9000 .Values.shard.tensorParallel | int) 1 | join " " -}}
{{- end }}

{{/* The model volume of a pod that has no claim of its own. */}}
{{- define "shardline.modelVolume" -}}
- name: models
  {{- with .Values.modelVolume }}
  {{- if .existingClaim }}
  persistentVolumeClaim: { claimName: {{ quote .existingClaim }}, readOnly: {{ .readOnly }} }
  {{- else }}
  emptyDir: {}
  {{- end }}
  {{- end }}
{{- end }}

{{/* Takes a name, a size and a storage class. */}}
{{- define "shardline.claim" -}}
- metadata: { name: {{ index . 0 }} }
  spec:
    accessModes: [ReadWriteOnce]
    resources:
      requests: { storage: {{ index . 1 }} }
    {{- with index . 2 }}
    storageClassName: {{ quote . }}
    {{- end }}
{{- end }}
