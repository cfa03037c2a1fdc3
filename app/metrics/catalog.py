"""The metrics that the server itself reports."""

from app.metrics.series import Kind

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
# No bound is more than a fifth above the one before, so neither is a percentile's error. 0.1 ms to 1000 s.
_DECADE = (1, 1.2, 1.4, 1.67, 2, 2.2, 2.5, 3, 3.5, 4.2, 5, 6, 7, 8.4)
FINE_SECONDS = (*(float(f"{step}e{power}") for power in range(-4, 3) for step in _DECADE), 1000.0)
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)

# Dashboards and autoscalers depend on these names, letter for letter.
TORCHSERVE: dict[str, tuple[Kind, str]] = {
    "Requests2XX": ("counter", "Responses with a status below 400."),
    "Requests4XX": ("counter", "Responses with a status from 400 to 499."),
    "Requests5XX": ("counter", "Responses with a status of 500 or more."),
    "ts_inference_requests_total": ("counter", "Prediction requests."),
    "ts_inference_latency_microseconds": ("counter", "Total time that predictions took, queue included."),
    "ts_queue_latency_microseconds": ("counter", "Total time that predictions waited in the queue."),
    "QueueTime": ("gauge", "Milliseconds that the last prediction waited in the queue."),
    "WorkerThreadTime": ("gauge", "Milliseconds that the last prediction spent outside queue and handler."),
    "WorkerLoadTime": ("gauge", "Milliseconds that a worker took to load its model."),
    "CPUUtilization": ("gauge", "Percent of the host's CPU time in use."),
    "MemoryUsed": ("gauge", "Megabytes of the host's memory in use."),
    "MemoryAvailable": ("gauge", "Megabytes of the host's memory available."),
    "MemoryUtilization": ("gauge", "Percent of the host's memory in use."),
    "DiskUsage": ("gauge", "Gigabytes of the root file system in use."),
    "DiskAvailable": ("gauge", "Gigabytes of the root file system available."),
    "DiskUtilization": ("gauge", "Percent of the root file system in use."),
    "GPUUtilization": ("gauge", "Percent of the time that the GPU was running a kernel."),
    "GPUMemoryUsed": ("gauge", "Megabytes of the GPU's memory in use."),
    "GPUMemoryUtilization": ("gauge", "Percent of the GPU's memory in use."),
}

UNITS = {  # As the lines of ts_metrics.log give them.
    **dict.fromkeys(["Requests2XX", "Requests4XX", "Requests5XX", "ts_inference_requests_total"], "Count"),
    **dict.fromkeys(["ts_inference_latency_microseconds", "ts_queue_latency_microseconds"], "Microseconds"),
    **dict.fromkeys(["QueueTime", "WorkerThreadTime", "WorkerLoadTime"], "Milliseconds"),
    **dict.fromkeys(["MemoryUsed", "MemoryAvailable", "GPUMemoryUsed"], "Megabytes"),
    **dict.fromkeys(["DiskUsage", "DiskAvailable"], "Gigabytes"),
    **{name: "Percent" for name in TORCHSERVE if name.endswith("Utilization")},
}

OURS: dict[str, tuple[Kind, str]] = {
    "relight_requests_total": ("counter", "Predictions, refused ones too, by their final status."),
    "relight_low_priority_requests_total": ("counter", "Low-priority predictions that were accepted."),
    "relight_shadow_requests_total": ("counter", "Copies for a shadow, by their status, or skipped."),
    "relight_shadow_comparisons_total": (
        "counter",
        "Copies by result: same, different, or why not compared.",
    ),
    "relight_shadow_largest_difference": ("gauge", "The largest gap between numbers that were not the same."),
    "relight_shadow_response_seconds": ("histogram", "Time that copies took, and their live requests."),
    "relight_rolled_back": ("gauge", "1 if the version was taken out of its split for its error rate."),
    "relight_response_seconds": ("histogram", "Time from a prediction's arrival to the end of its reply."),
    "relight_first_piece_seconds": ("histogram", "Time from a prediction's arrival to its stream's start."),
    "relight_stage_seconds_total": ("counter", "Time that handlers spent in each stage of their batches."),
    "relight_queue_wait_seconds": ("histogram", "Time that a prediction waited for a worker."),
    "relight_handler_duration_seconds": ("histogram", "Time that the handler took for a batch."),
    "relight_batch_size": ("histogram", "Requests in a batch."),
    "relight_queue_depth": ("gauge", "Requests waiting for a worker, except low-priority ones."),
    "relight_low_priority_queue_depth": ("gauge", "Low-priority requests waiting for a worker."),
    "relight_queue_capacity": ("gauge", "Requests that may wait before more are refused."),
    "relight_ready_workers": ("gauge", "Workers that have loaded the model and take batches."),
    "relight_busy_workers": ("gauge", "Workers that are running a batch."),
    "relight_target_workers": ("gauge", "Workers that the model should have now."),
    "relight_model_sleeping": ("gauge", "1 if the model is asleep, and 0 if not."),
    "relight_model_memory_bytes": ("gauge", "Memory that the model's workers held when last measured."),
    "relight_model_gpu_memory_bytes": ("gauge", "The same on its GPUs."),
    "relight_model_last_used_timestamp_seconds": ("gauge", "When the model's last request arrived."),
    "relight_wakes_total": ("counter", "Times that the model began to wake."),
    "relight_sleeps_total": ("counter", "Times that the model was put to sleep."),
    "relight_restarts_total": ("counter", "Workers that were rebuilt after a failure."),
    "relight_failures_total": ("counter", "Failures of loads, batches and workers, by kind."),
    "relight_jobs": ("gauge", "Stored jobs, by their status. Replicas that share a store each count all."),
    "relight_dropped_log_lines_total": ("counter", "Lines that were dropped because nothing read the log."),
}

BUILT_IN = TORCHSERVE | OURS

BUCKETS = {  # Any other histogram has SECONDS.
    "relight_batch_size": BATCH_SIZES,
    "relight_response_seconds": FINE_SECONDS,
    "relight_first_piece_seconds": FINE_SECONDS,
    "relight_shadow_response_seconds": FINE_SECONDS,
}
