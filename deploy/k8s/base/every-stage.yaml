# Merged into all four Deployments.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: every-stage
spec:
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      automountServiceAccountToken: false
      # The variables for a Service named swath-* start with SWATH_, as Swath's settings do.
      enableServiceLinks: false
      # The preStop pause, then SWATH_SERVER__DRAIN_SECONDS, then time to clean up.
      terminationGracePeriodSeconds: 630
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: swath
          image: swath
          ports:
            - {name: health, containerPort: 8081}
            - {name: metrics, containerPort: 9090}
          env:
            - {name: SWATH_SERVER__HOST, value: 0.0.0.0}
            - {name: SWATH_SERVER__HEALTH_PORT, value: "8081"}
            - {name: SWATH_SERVER__METRICS_PORT, value: "9090"}
            - {name: SWATH_SERVER__DRAIN_SECONDS, value: "600"}
            - {name: SWATH_SERVER__LOG_FORMAT, value: json}
            - {name: SWATH_SERVER__TLS__CERT, value: /etc/swath/tls/tls.crt}
            - {name: SWATH_SERVER__TLS__KEY, value: /etc/swath/tls/tls.key}
            - name: SWATH_SERVER__TOKEN
              valueFrom:
                secretKeyRef: {name: swath-token, key: token}
            - {name: SWATH_SCRATCH_DIR, value: /scratch}
            - {name: TMPDIR, value: /scratch}
            - {name: HOME, value: /scratch}
          volumeMounts:
            - {name: config, mountPath: /etc/swath/config, readOnly: true}
            - {name: tls, mountPath: /etc/swath/tls, readOnly: true}
            - {name: scratch, mountPath: /scratch}
          startupProbe:
            grpc: {port: 8081, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            grpc: {port: 8081}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            grpc: {port: 8081, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Keeps taking calls while the pod's removal reaches DNS and the Service.
            preStop:
              sleep: {seconds: 10}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
