#!/bin/sh
# Usage: secrets.sh FOLDER [GATEWAY_DNS_NAME]...
#
# Writes a token, a private authority, certificates and a kustomization of the three Secrets into
# FOLDER. The token and the authority are kept if they are there; certificates are issued anew.
set -eu
umask 077
mkdir -p "$1"
cd "$1"
shift
echo '*' > .gitignore

new_key() {
    openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out "$1.key"
}

# issue FILE_STEM PURPOSE NAMES
issue() {
    new_key "$1"
    openssl req -x509 -new -key "$1.key" -subj "/CN=swath-$1" -CA ca.crt -CAkey ca.key -days 365 \
        -addext "basicConstraints=critical,CA:FALSE" -addext "keyUsage=critical,digitalSignature" \
        -addext "extendedKeyUsage=$2" -addext "subjectAltName=$3" -out "$1.crt"
}

[ -s token ] || printf %s "$(openssl rand -hex 32)" > token
if [ ! -s ca.crt ]; then
    new_key ca
    openssl req -x509 -new -key ca.key -subj /CN=swath-ca -days 3650 \
        -addext "keyUsage=critical,keyCertSign" -out ca.crt
fi

# localhost is for kubectl port-forward.
names=DNS:localhost,IP:127.0.0.1,DNS:swath-gateway,DNS:swath-gateway.swath
names=$names,DNS:swath-gateway.swath.svc,DNS:swath-gateway.swath.svc.cluster.local
for name in "$@"; do names=$names,DNS:$name; done
issue gateway serverAuth "$names"
# Only the gateway holds a certificate for calling, so one stage cannot call another.
issue client clientAuth DNS:swath-gateway
issue stage serverAuth DNS:swath-stage

cat > kustomization.yaml <<'END'
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: swath
generatorOptions: {disableNameSuffixHash: true}
secretGenerator:
  - name: swath-token
    files: [token]
  - name: swath-gateway-tls
    files: [ca.crt, tls.crt=gateway.crt, tls.key=gateway.key, client.crt, client.key]
  - name: swath-stage-tls
    files: [ca.crt, tls.crt=stage.crt, tls.key=stage.key]
END
