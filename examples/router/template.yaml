# A template for -python-template, -node-template or -shell-template. It meets the "restricted"
# Pod Security level. It names no image, so that comes from the flag for it.
metadata:
  labels:
    team: functions
spec:
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: runtime
      resources:
        requests: {cpu: 10m, memory: 32Mi}
        limits: {memory: 256Mi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
