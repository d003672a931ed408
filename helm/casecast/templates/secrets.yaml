{{- if not .Values.database.existingSecret }}
{{- $password := (include "casecast.kept" (list . "database") | fromJson).password | default (randAlphaNum 32) }}
{{- $server := printf "postgresql+psycopg2://casecast:%s@%s:5432" $password (include "casecast.name" (list . "postgres")) }}
{{- include "casecast.secret" (list . "database" (dict "password" $password "url" (print $server "/postgres") "airflow-url" (print $server "/airflow"))) }}
{{- end }}

{{- if and (eq .Values.server.auth.mode "token") (not .Values.server.auth.existingSecret) }}
{{- $token := (include "casecast.kept" (list . "tokens") | fromJson).token | default (randAlphaNum 40) }}
{{- include "casecast.secret" (list . "tokens" (dict "token" $token "tokens" (list (dict "name" "default" "token" $token) | toJson))) }}
{{- end }}

{{- if and (eq .Values.server.auth.mode "mtls") (not (and .Values.server.tls.enabled .Values.server.tls.existingSecret)) }}
{{- fail "server.auth.mode=mtls needs server.tls.existingSecret, from the authority that signs your clients' certificates." }}
{{- end }}
{{- if and .Values.server.tls.enabled (not .Values.server.tls.existingSecret) }}
{{- $tls := include "casecast.kept" (list . "tls") | fromJson }}
{{- if not $tls }}
{{- $names := list "localhost" }}
{{- range $service := list "server" "headless" }}
{{- range $suffix := list "" ".%s" ".%s.svc" ".%s.svc.cluster.local" }}
{{- $names = append $names (print (include "casecast.name" (list $ $service)) (replace "%s" $.Release.Namespace $suffix)) }}
{{- end }}
{{- end }}
{{- $authority := genCA "casecast" 3650 }}
{{- $signed := genSignedCert (index $names 1) (list "127.0.0.1") $names 3650 $authority }}
{{- $tls = dict "ca.crt" $authority.Cert "tls.crt" $signed.Cert "tls.key" $signed.Key }}
{{- end }}
{{- include "casecast.secret" (list . "tls" $tls) }}
{{- end }}

{{- if and .Values.airflow.enabled (not .Values.airflow.existingSecret) }}
{{- $kept := include "casecast.kept" (list . "airflow") | fromJson }}
{{- $passwords := $kept.passwords | default "{}" | fromJson }}
{{- range $name, $_ := .Values.airflow.users }}
{{- $_ := set $passwords $name (get $passwords $name | default (randAlphaNum 24)) }}
{{- end }}
{{- $fresh := dict "jwt-secret" (randAlphaNum 64) "secret-key" (randAlphaNum 64) "fernet-key" (randAlphaNum 32 | b64enc) }}
{{- include "casecast.secret" (list . "airflow" (merge (dict "passwords" (toJson $passwords)) $kept $fresh)) }}
{{- end }}
