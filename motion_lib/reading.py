"""From files to a library, on all cores where that pays."""

import importlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from motion_lib import packed
from motion_lib.conventions import interpret
from motion_lib.defects import find_defects
from motion_lib.errors import InputError, NotAClipError, blamed_on, refuse_files
from motion_lib.formats.recording import Recording
from motion_lib.library import MotionLib, StoredClip
from motion_lib.names import distinct_names
from motion_lib.options import Entry, ReadOptions, Source, Stated
from motion_lib.selection import Selection
from motion_lib.skeleton import ROOT_QPOS
from motion_lib.sources import Paths, clip_name, find_sources, is_lerobot_dataset

# Readers are imported on use: onnx alone would add half a second to the start of every worker.
_READERS = {
    ".csv": "csv",
    ".npz": "npz",
    ".pkl": "pkl",
    ".motion": "protomotions",
    ".pt": "protomotions",
    ".onnx": "onnx",
}
_LIBRARY_SUFFIXES = (".pt", packed.SUFFIX)
# Work is counted in bytes of file. Workers take a second or two to start, in which one core reads about this many.
_MIN_PARALLEL_WORK = 128 * 2**20
_WORK_PER_FILE = 200_000
_BYTES_PER_SHARD = 256 * 2**20

_Member = Recording | StoredClip
"""A clip of a file: as recorded, or ready to play if the file is a packed library."""


@dataclass
class Findings:
    """What a set of paths holds."""

    clips: list[StoredClip] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """A message for each file, or clip of a library file, that cannot be used."""
    passed_over: list[Path] = field(default_factory=list)
    """Files in folders that are something else, such as checkpoints."""
    names: set[str] = field(default_factory=set)
    """Of every clip that was met, selected or not."""

    def add(self, other: "Findings") -> None:
        self.clips += other.clips
        self.problems += other.problems
        self.passed_over += other.passed_over
        self.names |= other.names

    @contextmanager
    def noting_problems(self, blamed: object) -> Iterator[None]:
        try:
            with blamed_on(blamed):
                yield
        except InputError as error:
            self.problems.append(" ".join(str(error).splitlines()))


class _Task(NamedTuple):
    """One file, which is opened once however many entries take clips from it."""

    sources: list[Source]
    name: str
    shard: slice = slice(None)
    """This task's clips of a large library file."""


def load_library(
    paths: Paths,
    options: ReadOptions,
    defaults: Stated,
    *,
    skip_bad: bool = False,
    avoid: Sequence[Path] = (),
) -> MotionLib:
    """The distinct clips at these paths, less the files in `avoid` that a folder or a pattern turns up."""
    sources, problems = find_sources(paths, defaults)
    sources = [source for source in sources if source.is_named or source.path not in avoid]
    if not problems and (library := _as_it_is(sources, options)) is not None:
        return library
    found = read_sources(sources, problems, options)
    if not (skip_bad and found.clips):
        refuse_files(found.problems, bool(found.clips))
    if found.problems:
        options.selection.check_against(found.names)
    library = MotionLib(found.clips, options.control_fps)
    library.skipped = tuple(found.problems)
    return library


def read_sources(sources: list[Source], problems: list[str], options: ReadOptions) -> Findings:
    found = Findings(problems=list(problems))
    for part in _run(_plan(sources), options):
        found.add(part)
    found.problems = list(dict.fromkeys(found.problems))
    if not found.problems:
        options.selection.check_against(found.names)
        if not found.clips and found.names:
            raise InputError("--only and --exclude leave no clips; widen them")
    found.clips = _named_apart(found.clips)
    return found


def _as_it_is(sources: list[Source], options: ReadOptions) -> MotionLib | None:
    """A packed library that is wanted whole stays mapped."""
    if len(sources) != 1 or sources[0].path.suffix.lower() != packed.SUFFIX:
        return None
    (source,) = sources
    with blamed_on(source.path):
        library, joint_names = _open_packed(source.path, options)
    is_whole = options.selection == Selection() and source.entry == Entry()
    # Saved rollouts can coincide, as those of two clips that begin alike.
    is_distinct = len({clip.digest for clip in library.clips}) == len(library)
    return library if is_whole and is_distinct and _is_unchanged(source, joint_names, options) else None


def _open_packed(path: Path, options: ReadOptions) -> tuple[MotionLib, tuple[str, ...]]:
    library, joint_names = packed.open_packed(path)
    if library.fps != options.control_fps:
        raise InputError(
            f"it is packed at {library.fps:g} Hz and the control rate is {options.control_fps:g} Hz; "
            f"pack its clips again with --control-fps {options.control_fps:g}"
        )
    return library, joint_names


def _is_unchanged(source: Source, joint_names: tuple[str, ...], options: ReadOptions) -> bool:
    stated = source.stated
    return joint_names == options.skeleton.joint_names and not (stated.trim_start or stated.trim_end)


def _plan(sources: list[Source]) -> list[_Task]:
    by_path = defaultdict(list)
    for source in sources:
        by_path[source.path].append(source)
    names = distinct_names([(clip_name(path), path.parts) for path in by_path])
    tasks = []
    for (path, same_file), name in zip(by_path.items(), names, strict=True):
        shards = 1 + _size(path) // _BYTES_PER_SHARD if path.suffix.lower() == ".pt" else 1
        tasks += [_Task(same_file, name, slice(shard, None, shards)) for shard in range(shards)]
    return tasks


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # The reader reports it.
        return 0


def _run(tasks: list[_Task], options: ReadOptions) -> Iterable[Findings]:
    paths = [task.sources[0].path for task in tasks]
    work = sum(_WORK_PER_FILE + _size(path) for path in paths if path.suffix.lower() != packed.SUFFIX)
    if len(tasks) < 2 or work < _MIN_PARALLEL_WORK:
        return [_read_all(tasks, options)]
    # Unlike multiprocessing, joblib neither forks a process that may hold CUDA nor runs the user's script again.
    import joblib

    # Enough batches to even out the workers, and few enough that sending the robot with each costs nothing.
    size = max(1, min(64, len(tasks) // (4 * joblib.cpu_count())))
    batches = (joblib.delayed(_read_all)(tasks[i : i + size], options) for i in range(0, len(tasks), size))
    with joblib.parallel_config("loky", idle_worker_timeout=5):
        return joblib.Parallel(n_jobs=-1, batch_size=1, max_nbytes=None)(batches)


def _read_all(tasks: list[_Task], options: ReadOptions) -> Findings:
    found = Findings()
    for task in tasks:
        with found.noting_problems(task.sources[0].path):
            _read(task, options, found)
    return found


def _read(task: _Task, options: ReadOptions, found: Findings) -> None:
    path, sources = task.sources[0].path, task.sources
    if path.suffix.lower() not in _LIBRARY_SUFFIXES and not is_lerobot_dataset(path):
        # Chosen before reading, so that a bad file can be excluded.
        sources = [it for it in sources if _is_selected([it.entry.name or task.name], options, found)]
        if not sources:
            return
    try:
        members, joint_names = _members(path, options)
    except NotAClipError:
        if any(source.is_named for source in sources):
            raise
        found.passed_over.append(path)
        return

    for source, member in _wanted(members, sources, task.shard, found):
        own_names = _names_of(member)
        names = [source.entry.name] if source.entry.name else own_names or [task.name]
        if _is_selected(names, options, found):
            with found.noting_problems(f"{path}, clip {own_names[0]}" if own_names else path):
                clip = _stored(member, joint_names, source, options)
                weight = clip.weight * (1.0 if source.entry.weight is None else source.entry.weight)
                found.clips.append(clip._replace(info=replace(clip.info, name=names[0]), weight=weight))


def _wanted(
    members: Sequence[_Member], sources: list[Source], shard: slice, found: Findings
) -> Iterator[tuple[Source, _Member]]:
    by_name = {name: member for member in members for name in _names_of(member)}
    for source in sources:
        name = source.entry.clip
        if name is None or name in by_name:
            yield from ((source, member) for member in (members if name is None else [by_name[name]])[shard])
        else:
            found.problems.append(f"{source.path}: it has no clip named {name!r}; `inspect` lists the names")


def _members(path: Path, options: ReadOptions) -> tuple[Sequence[_Member], tuple[str, ...]]:
    """The file's clips, and for a packed library the names of their joints."""
    suffix = path.suffix.lower()
    if suffix == packed.SUFFIX:
        library, joint_names = _open_packed(path, options)
        return [library.stored(motion_id) for motion_id in range(len(library))], joint_names
    reader = ("lerobot" if is_lerobot_dataset(path) else "sonic") if path.is_dir() else _READERS.get(suffix)
    if reader is None:
        raise InputError(f"its format is not supported; convert it to one of {', '.join(_READERS)}")
    return importlib.import_module(f"motion_lib.formats.{reader}").read(path, options), ()


def _names_of(member: _Member) -> list[str]:
    """A clip's names within a library file. A file of one clip gives it none."""
    if isinstance(member, StoredClip):
        return [member.info.name, *member.info.aliases]
    return [] if member.name is None else [member.name]


def _is_selected(names: list[str], options: ReadOptions, found: Findings) -> bool:
    found.names.update(names)
    return options.selection.admits(*names)


def _as_recording(clip: StoredClip, joint_names: tuple[str, ...], fps: float) -> Recording:
    root_pos, root_quat, joint_pos = np.hsplit(clip.qpos, [3, ROOT_QPOS])
    known = Recording("packed", root_pos, root_quat, joint_pos, fps, "wxyz", None, joint_names, qvel=clip.qvel)
    return replace(known, is_quat_order_certain=True, name=clip.info.name, weight=clip.weight)


def _stored(member: _Member, joint_names: tuple[str, ...], source: Source, options: ReadOptions) -> StoredClip:
    if isinstance(member, StoredClip) and _is_unchanged(source, joint_names, options):
        return member
    recording = member if isinstance(member, Recording) else _as_recording(member, joint_names, options.control_fps)
    read = interpret(recording, source, options)
    defects = find_defects(read.clip, options.skeleton, read.relied_on.trim_start or 0)
    stored = StoredClip.of(read.clip, options.control_fps, defects)
    info = replace(stored.info, reading=read.reading, entry=Entry(clip=recording.name).over(read.relied_on))
    return stored._replace(info=info, weight=recording.weight)


def _named_apart(clips: list[StoredClip]) -> list[StoredClip]:
    """Files already have distinct names, but library files and lists may give different clips the same one."""
    paths = {(clip.info.name, clip.info.digest): clip.info.source or Path() for clip in reversed(clips)}
    keys = list(paths)[::-1]
    wanted = [(name, (*paths[name, digest].parts, name)) for name, digest in keys]
    names = dict(zip(keys, distinct_names(wanted), strict=True))
    renamed = ((clip, names[clip.info.name, clip.info.digest]) for clip in clips)
    return [it if name == it.info.name else it._replace(info=replace(it.info, name=name)) for it, name in renamed]
