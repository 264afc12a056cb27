import subprocess

import pytest
import yaml

from tests.deploy.manifests import ROOT, tool

FOLDER = ROOT / "deploy/prometheus"


@pytest.mark.external
def test_promtool_passes_the_rules():
    subprocess.run([tool("promtool"), "check", "rules", "alerts.yaml"], cwd=FOLDER, check=True)
    subprocess.run([tool("promtool"), "test", "rules", "alerts.test.yaml"], cwd=FOLDER, check=True)


def test_every_alert_has_a_case_that_fires_it_and_a_line_in_the_docs():
    (group,) = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]
    cases = yaml.safe_load((FOLDER / "alerts.test.yaml").read_text())["tests"]
    checks = [check for case in cases for check in case.get("alert_rule_test", [])]
    names = {rule["alert"] for rule in group["rules"]}
    assert names == {check["alertname"] for check in checks if check["exp_alerts"]}
    manual = (ROOT / "docs/kubernetes.md").read_text()
    assert not [name for name in names if f"`{name}`" not in manual]
