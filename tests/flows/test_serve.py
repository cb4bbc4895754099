"""`pteline serve`: a real Prefect server, its UI, and the watch flow."""

import json
import re
import shutil
import socket
import sys
import time

import pytest

from bundles import publish
from project import STAGES, serving, wait_until
from pteline.store.releases import ReleaseStore
from s3_server import KEY_ID, SECRET


def read(server, what, **body):
    time.sleep(0.5)  # this is polled
    return server.post(f"/api/{what}/filter", json=body).raise_for_status().json()


def events(server):
    found = read(server, "events", filter={"event": {"prefix": ["pteline."]}, "order": "ASC"})["events"]
    return [(event["event"].removeprefix("pteline.release."), event["payload"]) for event in found]


def watches(server, state):
    return read(
        server,
        "flow_runs",
        flow_runs={"state": {"name": {"any_": [state]}}},
        flows={"name": {"any_": ["pteline-watch"]}},
    )


def test_a_new_checkpoint_makes_one_release_and_a_broken_one_none(published, bucket):
    source, store = bucket.beside("training"), ReleaseStore(f"{bucket.address}/tiny/cpu")
    publish(store, "the release so far")
    weights = (published.folder / "checkpoint" / "model.safetensors").read_bytes()
    source.put_folder(published.folder / "checkpoint")
    source.put("model.safetensors", weights[: len(weights) // 2])
    config = (published.folder / "pteline.yaml").read_text().replace("./checkpoint", source.address)
    config += f"publish: {{remote: {bucket.address}}}\nschedule: {{interval: 3s, settle: 0.2}}\n"
    (published.folder / "pteline.yaml").write_text(config)

    with serving(published) as server:
        wait_until(lambda: watches(server, "Unchanged"))
        ((kind, told),) = events(server)
        assert (kind, store.find("latest").version) == ("rejected", 1) and "model.safetensors" in told["message"]

        source.put("model.safetensors", weights)
        wait_until(lambda: watches(server, "Published"))
        looks = len(watches(server, "Unchanged"))
        wait_until(lambda: len(watches(server, "Unchanged")) > looks)
        wait_until(lambda: len(events(server)) > 1, 60)  # the server stores events in batches
        assert [(kind, told.get("version")) for kind, told in events(server)] == [("rejected", None), ("published", 2)]
        assert (list(store.versions()), store.find("latest").version) == ([1, 2], 2)
        assert (len(watches(server, "Rejected")), len(watches(server, "Published"))) == (1, 1)

        assert {"tiny-cpu-report", "tiny-figures"} <= {artifact["key"] for artifact in read(server, "artifacts")}
        form = server.get("/api/deployments/name/pteline-export/tiny").json()["parameter_openapi_schema"]["properties"]
        assert list(form) == [
            "config",
            "targets",
            "source",
            "revision",
            "effort",
            "overrides",
            "adapter",
            "channel",
            "note",
        ]
        assert server.get("/api/hello", headers={"Host": "evil.example"}).status_code == 400
        preflight = {"Origin": "http://evil.example", "Access-Control-Request-Method": "POST"}
        assert "access-control-allow-origin" not in server.options("/api/flows/", headers=preflight).headers
    kept = [path.read_bytes() for path in published.workspace.glob("[lp]*/**/*") if path.is_file()]
    assert not any(secret.encode() in content for content in kept for secret in (KEY_ID, SECRET))


OWN_FLOW = """
import json, pteline
from prefect import flow
from prefect.deployments import run_deployment

@flow(name="weekly")
def weekly():
    return pteline.run("pteline.yaml", note="from a flow")

def deployed(**parameters):
    return run_deployment("pteline-export/tiny", parameters=parameters, poll_interval=0.5).state.result()

results = [weekly(), deployed(overrides=["validation.max_kl=0.29"])]
try:
    deployed(overrides=["validation.max_kl=0.001"])
except pteline.GateError as error:
    results.append(error.summary)
print(json.dumps([[each.targets["cpu"].status, each.targets["cpu"].channel] for each in results]))
"""


def test_an_export_is_a_subflow_of_the_users_and_a_deployment_returns_its_result(published):
    shutil.rmtree(published.workspace / "releases")
    (published.folder / "own.py").write_text(OWN_FLOW)
    with serving(published) as server:
        settings = {"PREFECT_API_URL": f"{server.base_url}/api", "PREFECT_HOME": str(published.folder / "home")}
        told = published.call("own.py", program=sys.executable, PREFECT_LOGGING_LEVEL="CRITICAL", **settings).stdout
        assert json.loads(told) == [["published", "latest"], ["published", "trial"], ["rejected", None]]
        (own,) = read(server, "flow_runs", flows={"name": {"any_": ["weekly"]}})
        (inner,) = read(server, "flow_runs", flow_runs={"parent_flow_run_id": {"any_": [own["id"]]}})
        assert inner["state"]["message"] == "Published cpu as version 1."

        trial = {"state": {"type": {"any_": ["COMPLETED"]}}, "deployment_id": {"is_null_": False}}
        (run,) = read(server, "flow_runs", flow_runs=trial)
        lines = [
            log["message"]
            for log in read(server, "logs", logs={"flow_run_id": {"any_": [run["id"]]}})
            if log["task_run_id"]
        ]
        assert "quantize cpu: reused" in lines and all(re.search("|".join(STAGES), line) for line in lines)


def test_serve_refuses_what_cannot_work(project):
    assert "would let others run code" in project.call("serve", "pteline.yaml", "--host", "0.0.0.0", expect=2).stderr
    shutil.copy(project.folder / "pteline.yaml", project.folder / "copy.yaml")
    assert "both have the name" in project.call("serve", "pteline.yaml", "copy.yaml", expect=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert (
            "another --port" in project.call("serve", "pteline.yaml", "--port", taken.getsockname()[1], expect=2).stderr
        )


@pytest.fixture
def browser(tmp_path):
    from selenium import webdriver

    assert shutil.which("chromium") and shutil.which("chromedriver"), "install chromium and its driver"
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless no-sandbox disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    for flag in [
        *flags.split(),
        "disable-component-update",
        "window-size=1280,1000",
        f"user-data-dir={tmp_path / 'chromium'}",
    ]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.implicitly_wait(60)
        yield driver
        driver.save_screenshot(str(tmp_path / "last.png"))


@pytest.mark.real
def test_a_run_is_started_from_the_ui_and_its_report_is_seen_there(published, browser):
    def click(path):
        browser.find_element("xpath", path).click()

    with serving(published) as server:
        deployment = server.get("/api/deployments/name/pteline-export/tiny").json()["id"]
        browser.get(str(server.base_url))
        click("//a[normalize-space()='Deployments']")
        click(f"//a[contains(@href, '{deployment}')]")
        click("//button[normalize-space()='Run']")
        click("//*[@role='menuitem'][contains(., 'Custom run')]")
        click("(//button[normalize-space()='Add item'])[2]")
        browser.find_element("xpath", "(//textarea)[4]").send_keys("validation.max_kl=0.4375")
        time.sleep(2)  # the form takes in what was typed after a pause
        click("//button[normalize-space()='Submit']")
        ended = {"deployment_id": {"any_": [deployment]}, "state": {"type": {"any_": ["COMPLETED", "FAILED"]}}}
        (run,) = wait_until(lambda: read(server, "flow_runs", flow_runs=ended))
        assert run["state"]["message"] == "Published cpu as version 1, on the channel trial."
        browser.get(f"{server.base_url}/v2/runs/flow-run/{run['id']}")
        click("//*[@role='tab'][contains(., 'Task Runs')]")
        assert browser.find_element("xpath", "//a[contains(., 'validate cpu')]").is_displayed()
        click("//*[@role='tab'][contains(., 'Artifacts')]")
        click("//a[contains(., 'tiny-cpu-report')]")
        assert browser.find_element("xpath", "//li[contains(., 'may be 0.4375')]").is_displayed()
        assert browser.find_element("xpath", "//img[@alt='Size against KL']").get_property("naturalWidth") > 100
