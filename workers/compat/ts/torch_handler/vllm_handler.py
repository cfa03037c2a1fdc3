raise ImportError(
    f"{__name__} is TorchServe's vLLM integration, which relight does not provide as a class. An archive "
    "whose handler is vllm_handler itself is served by vLLM's own server: see docs/engines.md"
)
