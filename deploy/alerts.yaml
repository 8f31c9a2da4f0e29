# Prometheus rules for daemons that run with --metrics. List this file under rule_files.
groups:
  - name: ckptd
    rules:
      # Set the limit to about three times the interval between your commits.
      # Only the daemon that saw the run last counts, since a job may have moved to other nodes.
      - alert: CkptdRunStoppedCommitting
        expr: bottomk by (run) (1, ckptd_run_idle_seconds) > 3600 unless ckptd_run_closed == 1
        labels:
          severity: critical
        annotations:
          summary: "Run {{ $labels.run }} has committed nothing for {{ $value | humanizeDuration }}"
      - alert: CkptdSavesFailing
        expr: increase(ckptd_failures_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "Saves have failed on {{ $labels.instance }}; the daemon's log says why"
