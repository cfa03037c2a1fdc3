"""The older home of the streaming call. TorchServe's worker wire format has no counterpart here."""

from ts.handler_utils.utils import send_intermediate_predict_response

__all__ = ["send_intermediate_predict_response"]
