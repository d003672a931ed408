{{- if .Values.monitoring.enabled }}
{{- $server := list . "server" }}
{{- $metadata := merge (include "casecast.metadata" $server | fromYaml) (dict "labels" .Values.monitoring.labels) }}
{{- $ours := printf "{namespace=%q, service=%q}" .Release.Namespace (include "casecast.name" $server) -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "casecast.selector" $server | nindent 6 }}
  endpoints:
    - {port: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  groups:
    - name: casecast
      rules:
        - alert: CasecastNoSuccessfulNight
          expr: time() - max by (process) (casecast_last_good_night_timestamp_seconds{{ $ours }}) > {{ .Values.monitoring.nightOverdueHours }} * 3600
          labels: {severity: warning}
          annotations:
            summary: No night of {{ "{{ $labels.process }}" }} has ended well lately. See its last casecast_retrain run.
        - alert: CasecastHistoryBacklog
          expr: casecast_history_backlog_bytes{{ $ours }} / casecast_history_capacity_bytes{{ $ours }} > 0.1
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: History is piling up on {{ "{{ $labels.pod }}" }}, which refuses calls once its spool is full. Check Postgres.
        - alert: CasecastSwapFailed
          expr: max by (process) (casecast_swap_failed{{ $ours }}) > 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: The live model of {{ "{{ $labels.process }}" }} cannot be loaded. See the server's log, and roll back.
{{- end }}
