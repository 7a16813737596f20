"""Posts to a Slack-compatible webhook at the end of a run. The URL is a secret, so it is never logged or shown."""

import html
import logging
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from pathlib import Path

import httpx

from motion_lib.errors import InputError, counted
from motion_lib.paths import user_path
from protomotions_eval.results.result import Result

URL_VARIABLE = "PROTOMOTIONS_EVAL_WEBHOOK"
_TIMEOUT = 10.0  # s
_MAX_RETRIES, _MAX_WAIT = 3, 60.0  # These limit a rate-limited post. The wait is in seconds, over all retries.
_MAX_LINES, _MAX_LINE_LENGTH = 40, 500
_AS_PLAIN_TEXT = {"mrkdwn": False, "parse": "none", "link_names": False, "unfurl_links": False, "unfurl_media": False}
# Servers that only imitate Slack ignore those switches, and would act on @all, a URL or [text](target).
_INSIDE_MARKUP = re.compile(r"(?<=@)(?<!\w@)|(?<=:)(?=//)|(?<=\])(?=\()")
_ZERO_WIDTH_SPACE = "\u200b"

_log = logging.getLogger(__name__)


def notify_result(result: Result, report: str | Path) -> bool:
    """Posts one result with its interval and its first failed clips. See `notify`."""
    summary, failed = result.summary(), result.failed_clips
    low, high = summary["success_interval_95"]
    lines = [
        f"{result.provenance.get('checkpoint') or 'The policy'}, {summary['mode']}: "
        f"{summary['success_rate']:.1%} success (95% interval {low:.1%} to {high:.1%}) "
        f"in {counted(summary['num_evaluated'], 'episode')} under {summary['rule']}"
    ]
    if failed:
        lines.append(f"Failed ({len(failed):,}): " + ", ".join(clip.name for clip in failed[:10]))
    return notify(lines, report)


@contextmanager
def posting_errors(command: str, folder: str | Path) -> Iterator[None]:
    """Posts an error that ends the run and raises it again, so that a silent webhook means a run that goes on."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, InputError | OSError) else f"{type(error).__name__}: {error}"
        notify([f"The {command} in {user_path(folder).absolute()} stopped with an error:", cause])
        raise


def notify(lines: Sequence[str], report: str | Path | None = None) -> bool:
    """Posts the lines and the report's path to `$PROTOMOTIONS_EVAL_WEBHOOK`, if set. Returns whether that succeeded.

    A failure only logs a warning. Call this once the results are on disk.
    """
    url = os.environ.get(URL_VARIABLE, "").strip()
    if not url:
        return False
    shown = [line if len(line) <= _MAX_LINE_LENGTH else line[:_MAX_LINE_LENGTH] + "..." for line in lines[:_MAX_LINES]]
    if len(lines) > _MAX_LINES:
        shown.append(f"and {len(lines) - _MAX_LINES:,} more lines")
    if report is not None:
        shown.append(f"Report: {user_path(report).absolute()}")
    text = "\n".join(map(_as_text, shown))
    try:
        reply = _post(url, {"text": text} | _AS_PLAIN_TEXT)
        problem = None if reply.is_success else f"status {reply.status_code}"
    except Exception as error:  # Its message may quote the URL, and so may the server's reply.
        problem = type(error).__name__
    if problem is not None:
        _log.warning("the webhook was not posted (%s); check %s. No result is affected.", problem, URL_VARIABLE)
    return problem is None


def _post(url: str, message: dict[str, object]) -> httpx.Response:
    """Returns the last reply, without its body. Only status 429 is retried, since it says that nothing was posted."""
    waited = 0.0
    for retry in range(_MAX_RETRIES + 1):
        with _quiet(), httpx.stream("POST", url, json=message, timeout=_TIMEOUT) as reply:
            if reply.status_code != HTTPStatus.TOO_MANY_REQUESTS or retry == _MAX_RETRIES:
                break
        wait = _seconds_asked(reply.headers.get("retry-after", ""), default=2.0**retry)
        if (waited := waited + wait) > _MAX_WAIT:
            break
        time.sleep(wait)
    return reply


def _seconds_asked(retry_after: str, default: float) -> float:
    """Parses Retry-After, which is a date or a number of seconds (RFC 9110, 10.2.3). Some servers add a fraction."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(retry_after):
            return max(mktime_tz(date) - time.time(), 0.0)
    return default


def _as_text(line: str) -> str:
    """Escapes the line so that nothing in it is a mention, a link or a line break."""
    printable = "".join(character if character.isprintable() else " " for character in line)
    return _INSIDE_MARKUP.sub(_ZERO_WIDTH_SPACE, html.escape(printable, quote=False))


@contextmanager
def _quiet() -> Iterator[None]:
    """Disables logging up to INFO, at which httpx logs the URL and httpcore the host and the headers."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.INFO))
    try:
        yield
    finally:
        logging.disable(before)
