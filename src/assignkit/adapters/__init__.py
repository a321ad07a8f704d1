"""Assignment methods inside other frameworks' models. Each framework is imported only by its own subpackage."""

from assignkit.adapters.attachment import Attachment
from assignkit.adapters.dispatch import attach, detach, get_attachment

__all__ = ["Attachment", "attach", "detach", "get_attachment"]
