"""`dreamtune ui`: where to listen, and for how long."""

import secrets
import socket
import threading
import webbrowser
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from dreamtune.errors import DreamtuneError
from dreamtune.files import check_writable
from dreamtune.progress.console import reporting
from dreamtune.progress.reporter import Reporter
from dreamtune.settings.ui import UiSettings


def ui(*, reporter: Reporter | None = None, **options: Any) -> None:
    """Serves the web page until it is interrupted. `options` are `UiSettings`' fields."""
    with reporting(reporter, computes=False) as reporter:
        settings = UiSettings.from_mapping(options)
        if not find_spec("nicegui"):
            raise DreamtuneError(
                'The web page needs one more package. In dreamtune\'s folder, run: pip install ".[ui]"'
            )
        import uvicorn

        from dreamtune.web.guard import Guard, is_loopback
        from dreamtune.web.library import Library
        from dreamtune.web.site import build_site

        check_writable(settings.runs)
        with _listen(settings) as listener:
            host, port = listener.getsockname()[:2]
            token = settings.token
            if not token and not is_loopback(host):
                token = secrets.token_urlsafe(24)
            site = Guard(build_site(Library(settings.runs.absolute())), token)
            # Without a limit, an open tab or a download would keep the server from ever stopping.
            config = uvicorn.Config(site, log_level="warning", ws="wsproto", timeout_graceful_shutdown=2)
            server = uvicorn.Server(config)
            # In a thread of its own, as a notebook's main thread already has an event loop.
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            try:
                link = _link(host, port, token)
                reporter.say(f"dreamtune is at {link}\nCtrl-C closes the page. Training goes on without it.")
                if settings.browser:
                    webbrowser.open(link)
                with suppress(KeyboardInterrupt):
                    while thread.is_alive():
                        thread.join(0.5)  # Windows delivers Ctrl-C only between waits
            finally:
                server.should_exit = True
                thread.join()


def _listen(settings: UiSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise DreamtuneError(
            f"Cannot listen on port {settings.port} of {settings.host}. The page may be open already. "
            f"If not, choose another --port or --host. The system said: {error.strerror}"
        ) from error


def _link(host: str, port: int, token: str | None) -> str:
    if host in ("0.0.0.0", "::"):
        name = socket.gethostname()
    elif ":" in host:
        name = f"[{host}]"
    else:
        name = host
    query = f"?token={token}" if token else ""
    return f"http://{name}:{port}/{query}"
