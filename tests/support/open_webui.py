"""Open WebUI on loopback, set up as docs/open-webui.md says."""

import json
from contextlib import contextmanager, suppress

import httpx
from playwright.sync_api import expect

from tests.support.docs import blocks
from tests.support.installed import Programs
from tests.support.redis import reserve_port
from tests.support.waiting import until

PASSWORD = "a-password-for-tests"
ADMIN = "admin@example.com"


@contextmanager
def open_webui(home, gateway_url):
    """Yields its URL, once it answers."""
    with reserve_port() as holder, Programs(home) as programs, (home / "log").open("w") as log:
        port = holder.getsockname()[1]
        offline = {
            "DATA_DIR": programs.work,
            "OFFLINE_MODE": "true",
            "ENABLE_OLLAMA_API": "false",
            "ENABLE_OPENAI_API": "false",
            "ENABLE_VERSION_UPDATE_CHECK": "false",
            "ANONYMIZED_TELEMETRY": "false",
            "OPENAI_API_BASE_URL": f"{gateway_url}/v1",
            "RAG_EMBEDDING_ENGINE": "openai",
        }
        options = "--host", "127.0.0.1", "--port", port
        process = programs.start("open-webui", "serve", *options, env=offline, stdout=log, stderr=log)

        def answers():
            assert process.poll() is None, (home / "log").read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/health", verify=False).is_success

        until(answers, 300)
        yield f"http://127.0.0.1:{port}"


class Admin:
    """The page's steps, through the requests that the admin panel makes."""

    def __init__(self, http, gateway_url):
        self._http = http
        self._api = f"{gateway_url}/v1"
        token = self._post("/api/v1/auths/signup", name="Admin", email=ADMIN, password=PASSWORD)["token"]
        http.headers["authorization"] = f"Bearer {token}"

    def add_group(self, name, email):
        user = self._post("/api/v1/auths/add", name=email, email=email, password=PASSWORD, role="user")
        group = self._post("/api/v1/groups/create", name=name, description="")["id"]
        self._post(f"/api/v1/groups/id/{group}/users/add", user_ids=[user["id"]])
        return group

    def connect(self, key, model, **options):
        [headers] = map(json.loads, blocks("docs/open-webui.md", "json"))
        self._post(
            "/openai/config/update",
            ENABLE_OPENAI_API=True,
            OPENAI_API_BASE_URLS=[self._api],
            OPENAI_API_KEYS=[key],
            OPENAI_API_CONFIGS={"0": {"enable": True, "model_ids": [model], "headers": headers} | options},
        )

    def grant(self, model, groups):
        grants = [{"principal_type": "group", "principal_id": id, "permission": "read"} for id in groups]
        self._post("/api/v1/models/model/access/update", id=model, access_grants=grants)

    def embed_with(self, key, model):
        self._post(
            "/api/v1/retrieval/embedding/update",
            RAG_EMBEDDING_ENGINE="openai",
            RAG_EMBEDDING_MODEL=model,
            openai_config={"url": self._api, "key": key},
        )

    def _post(self, path, **body):
        response = self._http.post(path, json=body)
        assert response.is_success, response.text
        return response.json()


def signed_in(browser, url, email):
    """A browser's context. Open WebUI limits how often a person may sign in."""
    context = browser.new_context(base_url=url)
    context.set_default_timeout(90_000)
    with context.new_page() as page:
        page.goto("/auth")
        page.locator("#email").fill(email)
        page.locator("#password").fill(PASSWORD)
        page.keyboard.press("Enter")
        page.locator("#chat-input").wait_for()
    return context


class ChatPage:
    """A new chat in one person's browser. Each action returns the reply that it leads to."""

    def __init__(self, page):
        self._page = page
        self.text = page.locator("#response-content-container").last
        self._reply = self.text.locator("xpath=ancestor::div[starts-with(@id, 'message-')][1]")
        page.goto("/")

    def send(self, text):
        self._page.locator("#chat-input").fill(text)
        self._page.locator("#send-message-button").click()

    def say(self, text):
        return self._reply_to(lambda: self.send(text))

    def regenerate(self):
        self._reply.get_by_label("Regenerate").last.click()
        return self._reply_to(self._page.get_by_text("Try Again").click)

    def edit(self, text):
        """Replaces the user's last message."""
        message = self._page.locator(".user-message").last
        message.hover()
        message.get_by_label("Edit").click()
        message.locator("textarea").fill(text)
        return self._reply_to(self._page.locator("#confirm-edit-message-button").click)

    def fork(self):
        def accepted():  # Open WebUI refuses while its own tasks for the last reply are running.
            with self._page.expect_response("**/fork") as forking:
                self._reply.get_by_label("Fork chat").click()
            return forking.value.status != 409

        original = self._page.url
        until(accepted)
        expect(self._page).not_to_have_url(original)
        self._page.reload()
        return self.finished()

    def attach(self, name, text):
        file = {"name": name, "mimeType": "text/plain", "buffer": text.encode()}
        with self._page.expect_response("**/process/status*") as processing:
            self._page.locator("input[type=file][multiple]").last.set_input_files(file)
        processing.value.finished()
        expect(self._page.get_by_text(name)).to_be_visible()

    def finished(self):
        expect(self._reply.get_by_label("Regenerate").last).to_be_visible()
        return self.text.inner_text()

    def _reply_to(self, act):
        before = self._reply.get_attribute("id") if self._reply.count() else "none"
        act()
        expect(self._reply).not_to_have_id(before)
        return self.finished()
