{{- /* The mistakes that values.schema.json cannot put into words. */ -}}
{{- with .Values }}
{{- if gt (int .router.replicas) (int .shard.replicas) }}
{{- fail (printf "router.replicas is %v, but may be at most shard.replicas, which is %v: a router that holds no replica is never ready" .router.replicas .shard.replicas) }}
{{- end }}
{{- if and .modelVolume.readOnly (not .modelVolume.existingClaim) }}
{{- fail "modelVolume.readOnly needs modelVolume.existingClaim, as a new volume is empty" }}
{{- end }}
{{- if and (hasPrefix "/data/" .model.id) (not .modelVolume.existingClaim) }}
{{- fail "model.id is a path on the model volume; set modelVolume.existingClaim to the claim that holds it" }}
{{- end }}
{{- if and .inferencePool.enabled (not .inferencePool.endpointPicker.name) }}
{{- fail "inferencePool.enabled needs inferencePool.endpointPicker.name, the picker's Service" }}
{{- end }}
{{- if eq (int .service.httpPort) (int .service.grpcPort) }}
{{- fail "service.httpPort and service.grpcPort must differ" }}
{{- end }}
{{- range $name, $image := pick .image "router" "shard" }}
{{- if regexMatch "^[^@]*:[^/@]*$" $image }}
{{- fail (printf "image.%s has a tag; put that in image.tag" $name) }}
{{- end }}
{{- end }}
{{- $instead := dict
  "--model-id" "set model.id" "--revision" "set model.revision"
  "--num-shard" "set shard.tensorParallel" "--kv-offload-gb" "set kvOffload.memoryGb"
  "--kv-offload-dir" "set kvOffload.diskGb" "--kv-offload-dir-gb" "set kvOffload.diskGb"
  "--api-key" "set secrets.apiKey.name" "--graceful-termination-timeout" "set timeouts.drainSeconds"
  "--port" "set service.httpPort" "--grpc-port" "set service.grpcPort"
  "--hostname" "leave it out" "--listen" "leave it out" "--shards" "leave it out"
  "--tls-cert" "end TLS at a gateway" "--shard-tls-cert" "use the network plugin's encryption" }}
{{- range concat .extraArgs .router.extraArgs .shard.extraArgs }}
{{- $flag := splitList "=" . | first }}
{{- with get $instead $flag }}
{{- fail (printf "extraArgs may not have %s; %s" $flag .) }}
{{- end }}
{{- end }}
{{- end }}
