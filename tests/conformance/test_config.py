"""config.properties, the command line, TS_* variables and model-config.yaml."""

import pytest

from tests.conformance.harness import HOST, Server, assert_error, write_mar

HANDLER = """
    import os, time

    def handle(data, context):
        if data is None:
            return None
        time.sleep(float(context.get_request_header(0, "x-sleep") or 0))
        return [{
            "type": type(data[0]["body"]).__name__,
            "size": len(data[0]["body"]),
            "env": sorted(name for name in os.environ if name.startswith("DEMO_")),
        }]
"""

# A backslash at the end of a line continues a value in a properties file.
MODELS = r"""{\
  "tuned": {\
    "1.0": {\
        "defaultVersion": true,\
        "marName": "tuned.mar",\
        "minWorkers": 1,\
        "maxWorkers": 2,\
        "batchSize": 4,\
        "maxBatchDelay": 20,\
        "responseTimeout": 77\
    }\
  },\
  "layered": {"1.0": {"batchSize": 2, "maxBatchDelay": 30}}\
}"""


def archive(folder, name, **options):
    return write_mar(folder / f"{name}.mar", {"handler.py": HANDLER}, **options)


def model_names(server):
    return [model["modelName"] for model in server.management.get("/models").json()["models"]]


def pick(description, *keys):
    return [description[key] for key in keys]


def queue_capacity(server, name):
    return server.describe(name)["jobQueueStatus"]["remainingCapacity"]


@pytest.fixture(scope="class")
def server():
    server = Server(
        {
            "load_models": "tuned.mar,renamed=plain.mar",
            "models": MODELS,
            "job_queue_size": 11,
            "default_response_timeout": "$$DEMO_TIMEOUT$$",
            "max_request_size": 10_000,
            "decode_input_request": False,
            "blacklist_env_vars": "DEMO_SECRET.*",
            "allowed_urls": "file://.*/approved/.*,file://.*/reviewed/.*",
            "cors_allowed_origin": "https://app.example",
            "cors_allowed_methods": "GET, POST, OPTIONS",
            "cors_allowed_headers": "X-Custom",
            "number_of_netty_threads": 4,
            "a_key_nobody_knows": "is ignored",
        },
        env={"DEMO_TIMEOUT": "55", "DEMO_SECRET_KEY": "x", "TS_JOB_QUEUE_SIZE": "22"},
    )
    for name in "tuned", "plain", "unlisted":
        archive(server.store, name)
    with server:
        server.wait_ready("tuned")
        server.wait_ready("renamed")
        yield server


class TestProperties:
    def test_load_models_loads_what_it_lists_under_the_given_names(self, server):
        assert not {"plain", "unlisted"} & set(model_names(server))
        assert pick(server.describe("renamed"), "modelUrl", "loadedAtStartup") == ["plain.mar", True]

    def test_the_multi_line_models_json(self, server):
        keys = "minWorkers", "maxWorkers", "batchSize", "maxBatchDelay", "responseTimeout"
        assert pick(server.describe("tuned"), *keys) == [1, 2, 4, 20, 77]

    def test_values_can_name_environment_variables(self, server):
        assert server.describe("renamed")["responseTimeout"] == 55

    def test_ts_variables_are_ignored_unless_enabled(self, server):
        assert queue_capacity(server, "renamed") == 11

    def test_max_request_size(self, server):
        assert server.predict("renamed", content=b"x" * 10_000).json()["size"] == 10_000
        assert server.predict("renamed", content=b"x" * 10_001).status_code == 413

    def test_decode_input_request_off(self, server):
        assert server.predict("renamed", json={"x": 1}).json()["type"] == "bytearray"

    def test_workers_inherit_the_environment_except_blacklisted_names(self, server):
        assert server.predict("renamed").json()["env"] == ["DEMO_TIMEOUT"]

    def test_allowed_urls(self, server, tmp_path):
        def register_from(folder):
            (tmp_path / folder).mkdir()
            return server.register(archive(tmp_path / folder, folder).as_uri(), initial_workers=0)

        assert register_from("reviewed").status_code == 200
        assert register_from("elsewhere").is_client_error

    def test_cors_headers(self, server):
        origin = {"Origin": "https://app.example"}
        preflight = server.inference.options(
            "/predictions/renamed", headers={**origin, "Access-Control-Request-Method": "POST"}
        )
        assert preflight.is_success
        assert preflight.headers["access-control-allow-methods"] == "GET, POST, OPTIONS"
        assert preflight.headers["access-control-allow-headers"] == "X-Custom"
        for response in (
            preflight,
            server.predict("renamed", headers=origin),
            server.predict("absent", headers=origin),
            server.management.get("/models", headers=origin),
        ):
            assert response.headers["access-control-allow-origin"] == "https://app.example"

    def test_batch_settings_come_from_the_request_then_the_yaml_then_the_models_json(self, server):
        archive(server.store, "layered", config="batchSize: 3")
        for params, expected in ({}, [3, 30]), ({"batch_size": 5, "max_batch_delay": 40}, [5, 40]):
            assert server.register("layered.mar", initial_workers=0, **params).status_code == 200
            assert pick(server.describe("layered"), "batchSize", "maxBatchDelay") == expected
            server.management.delete("/models/layered")

    def test_model_config_yaml_starts_workers_and_sets_limits(self, server):
        config = {
            "minWorkers": 1,
            "maxWorkers": 3,
            "responseTimeout": 33,
            "startupTimeout": 144,
            "maxRetryTimeoutInSec": 60,
            "deviceType": "cpu",
        }
        archive(server.store, "yaml", config={**config, "jobQueueSize": 5})
        assert server.register("yaml.mar", initial_workers=0).status_code == 200
        assert pick(server.wait_ready("yaml"), *config) == list(config.values())
        assert queue_capacity(server, "yaml") == 5

    def test_response_timeout_fails_a_stuck_request(self, server):
        server.deploy("stuck", HANDLER, config={"responseTimeout": 1})
        response = server.predict("stuck", headers={"x-sleep": "60"})
        assert response.is_server_error and response.elapsed.total_seconds() < 30
        server.management.delete("/models/stuck")


def test_the_models_flag_overrides_load_models_and_all_means_the_whole_store():
    server = Server({"load_models": "one.mar"}, args=["--models", "all"])
    for name in "one", "two", ".hidden":
        archive(server.store, name)
    (server.store / "README.txt").write_text("not a model")
    with server:
        server.wait_ready("two")
        assert model_names(server) == ["one", "two"]


def test_enabled_ts_variables_override_the_file_and_the_command_line():
    server = Server(
        {"enable_envvars_config": True, "job_queue_size": 11},
        args=["--models", "from_flag.mar"],
        env={"TS_JOB_QUEUE_SIZE": "22", "TS_LOAD_MODELS": "from_env.mar"},
    )
    for name in "from_flag", "from_env":
        archive(server.store, name)
    with server:
        server.wait_ready("from_env")
        assert (model_names(server), queue_capacity(server, "from_env")) == (["from_env"], 22)


def test_ts_config_file_wins_over_the_flag_and_may_use_any_properties_syntax(tmp_path):
    server = Server({"job_queue_size": 11}, env={"TS_CONFIG_FILE": str(tmp_path / "chosen.properties")})
    ports = server.ports
    (tmp_path / "chosen.properties").write_text(
        f"""
        # a comment
        ! another comment
        inference_address=http\\://{HOST}\\:{ports["inference"]}
        management_address = {server.url("management")}
        metrics_address: {server.url("metrics")}
        grpc_inference_port {ports["grpc_inference"]}
        grpc_management_port={ports["grpc_management"]}
        disable_system_metrics=TRUE
        job_queue_size=1
        job_queue_size=33
        """
    )
    archive(server.store, "m")
    with server:
        server.register("m.mar")  # with no default_workers_per_model, this starts no worker
        assert (server.describe("m")["workers"], queue_capacity(server, "m")) == ([], 33)


def test_one_port_for_both_apis_and_a_bare_folder_as_on_sagemaker():
    server = Server({"default_service_handler": "service.py"}, args=["--models", "model=bare"])
    server.properties["management_address"] = server.management.base_url = server.url("inference")
    (server.store / "bare").mkdir()
    (server.store / "bare" / "service.py").write_text("def handle(data, context): return ['hello']")
    with server:
        assert server.wait_ready("model")["modelVersion"] == "1.0"
        assert server.inference.post("/invocations").text == "hello"
        assert_error(server.inference.post("/invocations?model_name=absent"), 404)
