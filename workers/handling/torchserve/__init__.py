"""The adapter for handlers in TorchServe's form: `handle(data, context)`, as a function or a method."""
