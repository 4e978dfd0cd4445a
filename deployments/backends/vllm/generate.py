"""An Engine on vLLM. vLLM schedules and samples; tokens become text here, as on every backend."""

import asyncio
import io
import logging
import os
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any
from weakref import WeakSet

from deployments.adapters.peft_config import OWN_MODEL
from deployments.backends.vllm import launch
from deployments.backends.vllm.adapters import VllmAdapter, VllmAdapters
from deployments.backends.vllm.checks import check_files
from deployments.backends.vllm.images import ProcessedInput, VllmVision, image_arguments
from deployments.backends.vllm.quantized import side_file_arguments
from deployments.backends.vllm.translate import FairPriorities, read_output, sampling_arguments
from deployments.backends.vllm.yielding import BACKGROUND_PRIORITY, HOLD_FILE_VARIABLE, HoldFile
from deployments.engine.grammar_compiler import GrammarCompiler
from deployments.engine.interfaces import Job, LoadedModel, Tokenizer, prefill_tokens
from deployments.engine.reply import Reply
from deployments.engine.step_health import STALL_S
from deployments.errors import (
    AdapterRefused,
    DeadlineExceeded,
    EngineFailure,
    FleetError,
    InvalidRequest,
    LoadError,
)
from deployments.files.sources import Source
from deployments.protocol.messages import Activity, Delta
from deployments.protocol.model_info import TextInfo
from deployments.protocol.specs import Share, TextSpec
from deployments.sizing.model_shape import read_shape
from deployments.sizing.vision import vision_info, why_blind
from deployments.tokenization.hf import HfTokenizer

logger = logging.getLogger(__name__)


def load(spec: TextSpec, share: Share) -> LoadedModel:
    source = Source.of(spec)
    folder = source.fetch()
    tokenizer = HfTokenizer.load(folder, spec.trust_remote_code)
    tokenizer.piece(0)  # builds a table, which would later block the event loop
    own_arguments = generating_arguments(spec, share) | side_file_arguments(source)
    adapters = None if spec.adapters is None else VllmAdapters(spec, share)
    own_arguments |= adapters.engine_arguments() if adapters else {}
    steps, hold = StepLog(share.kv_tokens), HoldFile()
    os.environ[HOLD_FILE_VARIABLE] = hold.path

    def start(more: Mapping[str, Any]) -> Any:
        arguments = launch.engine_arguments(spec, share, folder, {**own_arguments, **more})
        return launch.start(arguments, share, [lambda config, engine_index: steps])

    check_files(spec)
    llm, shape = None, read_shape(spec)
    if not (reason := why_blind(spec, shape, share)):
        try:
            llm = start(image_arguments(share))
        except LoadError as error:
            logger.warning("Serving %s as text only", spec.source, exc_info=error)
            reason = "vLLM did not start with its vision tower; the replica's log has more"
    llm = llm or start({})
    if not reason and not llm.model_config.supports_multimodal_inputs:
        reason = "vLLM runs it without its vision tower"
    vocab_size = llm.model_config.get_vocab_size()
    engine = VllmEngine(llm, tokenizer, vocab_size, steps, hold)
    info = TextInfo(**vision_info(spec, shape, reason))
    vision = None if reason else VllmVision(llm.renderer, tokenizer)
    host = adapters.host if adapters else None
    return LoadedModel(engine, tokenizer, vocab_size, info, vision=vision, adapters=host)


def generating_arguments(spec: TextSpec, share: Share) -> dict[str, Any]:
    arguments = {
        "runner": "generate",
        "enable_prefix_caching": None if spec.prefix_reuse else False,  # None: wherever it works
        "max_num_seqs": share.max_concurrency,
        "max_num_batched_tokens": prefill_tokens(share) + share.max_concurrency,
        "scheduling_policy": "priority",  # see FairPriorities
        "scheduler_cls": f"{__package__}.yielding.scheduler",
        "structured_outputs_config": {"backend": "guidance"},  # Job.grammar is in its syntax
        "generation_config": "vllm",  # a job has all its settings; take none from the checkpoint
        "enable_sleep_mode": share.device == "cuda" and spec.sleep_after_s is not None,
    }
    if share.device == "cpu":
        patches = "cpu_seeds" if spec.adapters is None else "cpu_adapters"
        arguments["worker_extension_cls"] = f"{__package__}.{patches}.CpuWorkerExtension"
    return arguments


class StepLog:
    """One of vLLM's stat loggers: it is told about every step of the engine's process."""

    def __init__(self, kv_tokens: int) -> None:
        self.activity = Activity()
        self.progress_s = time.monotonic()
        self._kv_tokens = kv_tokens

    def record(self, scheduler_stats: Any, iteration_stats: Any, *_: Any, **__: Any) -> None:
        self.progress_s = time.monotonic()
        preempted = iteration_stats.num_preempted_reqs if iteration_stats else 0
        self.activity = replace(self.activity, preempted=self.activity.preempted + preempted)
        if scheduler_stats:
            self.activity = replace(
                self.activity,
                running=scheduler_stats.num_running_reqs,
                batch_size=scheduler_stats.num_running_reqs,
                kv_used_tokens=round(scheduler_stats.kv_cache_usage * self._kv_tokens),
            )

    def log_engine_initialized(self) -> None:
        """vLLM requires this method."""


class VllmEngine:
    def __init__(
        self, llm: Any, tokenizer: Tokenizer, vocab_size: int, steps: StepLog, hold: HoldFile
    ) -> None:
        self._llm = llm
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._steps = steps
        self._grammars = GrammarCompiler(tokenizer, vocab_size)
        self._hold = hold
        self._priorities = {False: FairPriorities(), True: FairPriorities(BACKGROUND_PRIORITY)}
        self._background: dict[str, Reply] = {}  # by request id
        self._loop: asyncio.AbstractEventLoop | None = None
        self._aborted = 0
        self._adapters: WeakSet[VllmAdapter] = WeakSet()  # that vLLM has loaded once

    async def generate(self, job: Job) -> AsyncGenerator[Delta, None]:
        if job.grammar and job.resume_ids:
            raise EngineFailure("the reply was interrupted, and vLLM cannot resume mid-grammar")
        if job.deadline is not None and job.deadline <= time.time():
            raise DeadlineExceeded("the deadline passed before the reply began")
        self._loop = asyncio.get_running_loop()
        # vLLM gets no grammar that the sandbox refuses.
        reply = await self._grammars.start_reply(job)
        priorities = self._priorities[job.background]
        request_id, priority = uuid.uuid4().hex, priorities.assign(job.client)
        if job.background:
            self._background[request_id] = reply
        delta = Delta(prompt_tokens=len(job.prompt_ids), completion_tokens=len(job.resume_ids))
        try:
            with _explaining_errors():
                outputs = await self._submit(job, request_id, priority)
            yield delta
            while not delta.finish_reason:
                with _explaining_errors():
                    async with asyncio.timeout(job.deadline and job.deadline - time.time()):
                        output = await outputs.get()
                priorities.record_start(priority)
                if output.prompt_logprobs:  # a long prompt's take a while
                    delta = await asyncio.to_thread(read_output, reply, output)
                else:
                    delta = read_output(reply, output)
                if delta.finish_reason and not output.finished:
                    await self._abort(request_id)  # vLLM knows nothing of stop strings
                yield delta
        except (GeneratorExit, asyncio.CancelledError):
            self._aborted += not delta.finish_reason
            raise
        finally:
            self._background.pop(request_id, None)
            if not delta.finish_reason:
                await self._abort(request_id)

    def activity(self) -> Activity:
        stepping = self._steps.activity
        waiting = max(0, self._llm.get_num_unfinished_requests() - stepping.running)
        # vLLM does not say whose they are. Those that have tokens are taken to hold their KV.
        replies = list(self._background.values())
        tokens = sum(len(each.job.prompt_ids) + each.length for each in replies if each.length)
        background_waiting = min(waiting, len(replies))
        return replace(
            stepping,
            waiting=waiting - background_waiting,
            aborted=self._aborted,
            background_waiting=background_waiting,
            kv_background_tokens=min(tokens, stepping.kv_used_tokens),
        )

    def hold_background(self, is_held: bool) -> None:
        self._hold.set(is_held)

    def check_health(self) -> None:
        if self._llm.errored:
            raise EngineFailure("vLLM's engine has died")
        silent_s = time.monotonic() - self._steps.progress_s
        if silent_s > STALL_S and self._llm.get_num_unfinished_requests():
            raise EngineFailure(f"vLLM has been in one step for over {STALL_S} s")

    def sleep(self) -> None:
        """Moves the weights to the host's memory too."""
        if not self._llm.model_config.enable_sleep_mode:  # it would free nothing, in silence
            raise io.UnsupportedOperation("this vLLM was started without its sleep mode")
        self._run_on_loop(lambda: self._llm.sleep(level=1, mode="wait"))

    def wake(self) -> None:
        self._run_on_loop(self._llm.wake_up)

    def close(self) -> None:
        self._llm.shutdown()
        self._grammars.close()
        self._hold.close()

    def _run_on_loop(self, call: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """vLLM's client belongs to the event loop on which it was first used."""
        if not self._loop:
            raise EngineFailure("vLLM cannot sleep or wake before its first request")
        asyncio.run_coroutine_threadsafe(call(), self._loop).result(STALL_S)

    async def _submit(self, job: Job, request_id: str, priority: int) -> Any:
        """Unlike vLLM's `generate`, this returns once the job is accepted. `get()` its outputs."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        params = SamplingParams(
            **sampling_arguments(job, self._tokenizer, self._vocab_size),
            structured_outputs=job.grammar and StructuredOutputsParams(grammar=job.grammar),
            output_kind=RequestOutputKind.DELTA,
        )
        prompt: dict[str, Any] = {"prompt_token_ids": [*job.prompt_ids, *job.resume_ids]}
        if namespace := job.sequence_input.namespace:
            prompt["cache_salt"] = namespace
        if isinstance(job.input, ProcessedInput):
            prompt = {**job.input.processed, **prompt}
        elif not job.grammar:
            # Marked as ready, it is checked on this loop. Otherwise that happens on vLLM's thread,
            # which suits a grammar, and where this job would queue behind one.
            prompt["type"] = "token"
        lora = await self._added(job.sequence_input.adapter)
        if not self._llm.get_num_unfinished_requests():
            self._steps.progress_s = time.monotonic()  # idle time is not a stall
        return await self._llm.add_request(
            request_id, prompt, params, priority=priority, lora_request=lora
        )

    async def _added(self, adapter: object) -> Any:
        """If vLLM met an adapter that it cannot load only in a step, its engine would end."""
        if not isinstance(adapter, VllmAdapter):
            return None
        from vllm.lora.request import LoRARequest

        lora = LoRARequest(**asdict(adapter))
        if adapter not in self._adapters:
            try:
                await self._llm.add_lora(lora)
            except Exception as error:  # its process sends back the text of any
                logger.warning("vLLM cannot load an adapter: %s", error)
                message = f"vLLM cannot load this adapter; the log says why. {OWN_MODEL}"
                raise AdapterRefused(message, "model", "adapter_refused") from None
            self._adapters.add(adapter)
        return lora

    async def _abort(self, request_id: str) -> None:
        with suppress(Exception):  # a dead engine has nothing to abort
            await self._llm.abort(request_id)


@contextmanager
def _explaining_errors() -> Iterator[None]:
    from vllm.exceptions import VLLMValidationError

    try:
        yield
    except TimeoutError:
        raise DeadlineExceeded("the deadline passed before the reply ended") from None
    except VLLMValidationError as error:
        raise InvalidRequest(f"vLLM refused the request: {error}", error.parameter) from None
    except FleetError:
        raise
    except Exception as error:
        logger.exception("vLLM failed on a request")
        raise EngineFailure(f"vLLM failed on this request ({type(error).__name__})") from None
