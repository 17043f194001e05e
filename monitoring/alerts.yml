# Example rules for Prometheus. They expect `pgbraid run --metrics` to be scraped as the job "pgbraid".
# Fit the thresholds to your workload, and keep the last one well under max_slot_wal_keep_size.
groups:
  - name: pgbraid
    rules:
      - alert: PgbraidDown
        expr: up{job="pgbraid"} == 0 or absent(up{job="pgbraid"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "pgbraid {{ $labels.instance }} does not answer"
          description: "Unless a standby has taken over, nothing is replicated and the source keeps WAL. Run pgbraid status."

      - alert: PgbraidBlocked
        expr: pgbraid_state{state="blocked"} == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Subscription {{ $labels.subscription }} is blocked on {{ $labels.instance }}"
          description: "The daemon's log and pgbraid status give the error and its remedy."

      - alert: PgbraidDrift
        expr: pgbraid_drifted_tables > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} table(s) of subscription {{ $labels.subscription }} differ from the source's"
          description: "A change was made that the stream does not carry. pgbraid status names each table and its remedy."

      - alert: PgbraidLagging
        expr: pgbraid_lag_seconds > 60
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Subscription {{ $labels.subscription }} is {{ $value | humanizeDuration }} behind"
          description: "pgbraid status says whether it is catching up. Lag also grows during a pause or a first copy."

      - alert: PgbraidRetainsWal
        expr: pgbraid_retained_wal_bytes > 10 * 1024 ^ 3
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The slot of {{ $labels.subscription }} keeps {{ $value | humanize1024 }}B of WAL"
          description: "If there is no lag, look for an old open or prepared transaction on the source."
