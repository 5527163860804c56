"""What the MCP conformance suite asks of a server, on the official SDK. With `http` it prints its loopback URL."""

import asyncio
import json
import secrets
import socket
import sys
import time
import warnings
from datetime import UTC, datetime
from typing import Annotated

import uvicorn
from mcp import MCPError, types
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.mcpserver.prompts.base import UserMessage
from pydantic import Field

warnings.simplefilter("ignore")
server = MCPServer("conformance", version="1", log_level="CRITICAL")
PICTURE = types.ImageContent(data="iVBORw0KGgo=", mime_type="image/png")
Outcome = str | types.InputRequiredResult


def tool(function):
    return server.tool(f"test_{function.__name__}", description=function.__name__, structured_output=False)(function)


def prompt(function):
    return server.prompt(f"test_{function.__name__}", description=function.__name__)(function)


def embedded(uri):
    return types.EmbeddedResource(resource=types.TextResourceContents(uri=uri, mime_type="text/plain", text="Inside."))


def form(**fields):
    return {"type": "object", "properties": fields}


def question(field, kind="string"):
    params = types.ElicitRequestFormParams(message=f"{field}?", requested_schema=form(**{field: {"type": kind}}))
    return types.ElicitRequest(params=params)


def sample(text="Say something."):
    said = types.SamplingMessage(role="user", content=types.TextContent(text=text))
    return types.CreateMessageRequest(params=types.CreateMessageRequestParams(messages=[said], max_tokens=100))


def once_given(ctx, text, state=None, **requests):
    if requests.keys() <= (ctx.input_responses or {}).keys():
        return f"{text} {ctx.input_responses}"
    return types.InputRequiredResult(input_requests=requests, request_state=state)


@tool
def simple_text():
    return "Plain."


@tool
def image_content():
    return PICTURE


@tool
def audio_content():
    return types.AudioContent(data="UklGRg==", mime_type="audio/wav")


@tool
def embedded_resource():
    return embedded("test://embedded-resource")


@tool
def multiple_content_types():
    return ["Three kinds.", PICTURE, embedded("test://mixed-content-resource")]


@tool
def error_handling():
    raise ToolError("It always fails.")


@tool
async def tool_with_logging(ctx: Context):
    for step in ("Began", "Working", "Ended"):
        await ctx.info(step)
        await asyncio.sleep(0.05)
    return "Logged."


@tool
async def logging_tool(ctx: Context):
    await ctx.info("Only if asked for.")
    return "Logged."


@tool
async def tool_with_progress(ctx: Context):
    for done in (0, 50, 100):
        await ctx.report_progress(done, 100)
        await asyncio.sleep(0.05)
    return "Done."


@tool
async def sampling(prompt: str, ctx: Context):
    messages = sample(prompt).params.messages
    reply = await ctx.session.create_message(
        messages, max_tokens=100, related_request_id=ctx.request_context.request_id
    )
    return f"LLM response: {reply.content.text}"


async def elicited(ctx, message, **fields):
    return str(await ctx.session.elicit_form(message, form(**fields), ctx.request_context.request_id))


@tool
async def elicitation(message: str, ctx: Context):
    return await elicited(ctx, message, username={"type": "string"}, email={"type": "string"})


@tool
async def elicitation_sep1034_defaults(ctx: Context):
    return await elicited(
        ctx,
        "Defaults",
        name={"type": "string", "default": "John Doe"},
        age={"type": "integer", "default": 30},
        score={"type": "number", "default": 95.5},
        status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        verified={"type": "boolean", "default": True},
    )


@tool
async def elicitation_sep1330_enums(ctx: Context):
    plain = {"type": "string", "enum": ["option1", "option2", "option3"]}
    titled = [{"const": f"value{n}", "title": f"Choice {n}"} for n in (1, 2, 3)]
    return await elicited(
        ctx,
        "Choices",
        untitledSingle=plain,
        titledSingle={"type": "string", "oneOf": titled},
        legacyEnum={"type": "string", "enum": ["opt1", "opt2", "opt3"], "enumNames": ["One", "Two", "Three"]},
        untitledMulti={"type": "array", "items": plain},
        titledMulti={"type": "array", "items": {"anyOf": titled}},
    )


@tool
def custom_headers(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]):
    return region


@tool
def missing_capability(ctx: Context):
    if not ctx.client_capabilities.sampling:
        raise MCPError(-32021, "It needs sampling.", {"requiredCapabilities": {"sampling": {}}})
    return "Able."


@tool
async def trigger_tool_change(ctx: Context):
    await ctx.notify_tools_changed()
    return "Told."


@tool
async def trigger_prompt_change(ctx: Context):
    await ctx.notify_prompts_changed()
    return "Told."


@tool
def streaming_elicitation(ctx: Context) -> Outcome:
    return once_given(ctx, "Got", user_name=question("name"))


@tool
def input_required_result_elicitation(ctx: Context) -> Outcome:
    return once_given(ctx, "Hello,", user_name=question("name"))


@tool
def input_required_result_sampling(ctx: Context) -> Outcome:
    return once_given(ctx, "Got", capital_question=sample())


@tool
def input_required_result_list_roots(ctx: Context) -> Outcome:
    return once_given(ctx, "Got", client_roots=types.ListRootsRequest())


@tool
def input_required_result_request_state(ctx: Context) -> Outcome:
    return once_given(ctx, "state-ok", "first", confirm=question("ok", "boolean"))


@tool
def input_required_result_tampered_state(ctx: Context) -> Outcome:
    return once_given(ctx, "state-ok", "first", confirm=question("ok", "boolean"))


@tool
def input_required_result_multiple_inputs(ctx: Context) -> Outcome:
    wanted = {"user_name": question("name"), "greeting": sample(), "client_roots": types.ListRootsRequest()}
    return once_given(ctx, "Got", "first", **wanted)


@tool
def input_required_result_multi_round(ctx: Context) -> Outcome:
    if ctx.request_state is None:
        return once_given(ctx, "Got", "first", step1=question("name"))
    return once_given(ctx, "Got", "second", step2=question("color"))


@tool
def input_required_result_capabilities(ctx: Context) -> Outcome:
    wanted = {"sampling": sample(), "elicitation": question("name")}
    return once_given(
        ctx, "Got", **{key: each for key, each in wanted.items() if getattr(ctx.client_capabilities, key)}
    )


server.resource("test://static-text", name="text", description="Text")(lambda: "Text.")
server.resource("test://watched-resource", name="watched", description="Watched")(lambda: "Watched.")
server.resource("test://static-binary", name="binary", description="Bytes", mime_type="image/png")(lambda: b"\x89PNG")


@server.resource("test://template/{number}/data", mime_type="application/json")
def template(number: str):
    return json.dumps({"id": number})


@prompt
def simple_prompt():
    return "Plain."


@prompt
def prompt_with_arguments(arg1: str, arg2: str):
    return f"{arg1} and {arg2}"


@prompt
def prompt_with_embedded_resource(resourceUri: str):
    return [UserMessage(embedded(resourceUri))]


@prompt
def prompt_with_image():
    return [UserMessage(PICTURE), UserMessage("What is it?")]


@prompt
def input_required_result_prompt(ctx: Context):
    return once_given(ctx, "Got", user_context=question("context"))


@server.completion()
async def complete(ref, argument, context):
    return types.Completion(values=["paris"])


async def accept(ctx, params):
    return types.EmptyResult()


TASKS, tasks = "io.modelcontextprotocol/tasks", {}
TASK_TOOLS = (
    "slow_compute",
    "failing_job",
    "protocol_error_job",
    "confirm_delete",
    "multi_input",
    "test_tool_with_task",
)


@server.tool(description="Greets")
def greet(name: str):
    return f"Hello, {name}!"


for name in TASK_TOOLS:
    server.tool(name, description="A task")(lambda: "Done at once.")


def begin(name, params):
    now, text = datetime.now(UTC).isoformat(), f"Done with {params.get('inputResponses')}"
    task = {"taskId": secrets.token_hex(8), "status": "working", "createdAt": now, "lastUpdatedAt": now, "ttlMs": 60000}
    ending = {"status": "completed", "result": {"content": [{"type": "text", "text": text}], "isError": "fail" in name}}
    if name == "protocol_error_job":
        ending = {"status": "failed", "error": {"code": -32603, "message": "It broke."}}
    asked = question("ok", "boolean").model_dump(by_alias=True, exclude_none=True)
    wanted = dict.fromkeys({"confirm_delete": "a", "multi_input": "ab"}.get(name, ""), asked)
    tasks[task["taskId"]] = task, ending, wanted, time.time() + params.get("arguments", {}).get("seconds", 0)
    return task | {"resultType": "task"}


async def with_tasks(ctx, call_next):
    """The SDK has no tasks, so this is the least of that extension."""
    params = ctx.params or {}
    capabilities = params.get("_meta", {}).get("io.modelcontextprotocol/clientCapabilities", {})
    is_able, name = TASKS in capabilities.get("extensions", {}), params.get("name")
    is_a_task = ctx.method == "tools/call" and name in TASK_TOOLS
    is_about_one = ctx.method in ("tasks/get", "tasks/update", "tasks/cancel")
    if not is_able and (is_about_one or (is_a_task and name == "failing_job")):
        raise MCPError(-32021, "It needs tasks.", {"requiredCapabilities": {"extensions": {TASKS: {}}}})
    if is_able and is_a_task and name == "test_tool_with_task" and "inputResponses" not in params:
        return types.InputRequiredResult(input_requests={"user_name": question("name")})
    if not is_about_one:
        return begin(name, params) if is_able and is_a_task else await call_next(ctx)
    if params.get("taskId") not in tasks:
        raise MCPError(-32602, "No such task.")
    task, ending, wanted, due = tasks[params["taskId"]]
    for key in params.get("inputResponses", ()):
        wanted.pop(key, None)
    if task["status"] == "working" and not wanted and time.time() >= due:
        task |= ending
    if task["status"] == "working" and ctx.method == "tasks/cancel":
        task["status"] = "cancelled"
    waiting = {"status": "input_required", "inputRequests": wanted} if wanted and task["status"] == "working" else {}
    return {"resultType": "complete"} | (task | waiting if ctx.method == "tasks/get" else {})


server.middleware.insert(0, with_tasks)
server._lowlevel_server.extensions[TASKS] = {}
for method in ("logging/setLevel", "resources/subscribe", "resources/unsubscribe"):
    server._lowlevel_server.add_request_handler(method, types.RequestParams, accept)

if sys.argv[1:] == ["http"]:
    listener = socket.create_server(("127.0.0.1", 0))
    print(json.dumps({"url": f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"}), flush=True)
    config = uvicorn.Config(server.streamable_http_app(), log_level="critical", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([listener])
else:
    server.run()
