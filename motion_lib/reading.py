"""Reads clip files into a library, in parallel if there is enough work."""

import importlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from motion_lib import PACKED_SUFFIX, defects, packed
from motion_lib.clip import Clip
from motion_lib.conventions import interpret
from motion_lib.errors import InputError, NotAClipError, error_context, refuse_files
from motion_lib.formats import is_lerobot_dataset
from motion_lib.formats.recording import Recording
from motion_lib.library import MotionLib, StoredClip
from motion_lib.options import Entry, ReadOptions, Selection, Source
from motion_lib.paths import distinct_names
from motion_lib.sources import clip_name

# Readers are imported on use: onnx alone would add half a second to the start of every worker.
_READERS = {
    ".csv": "csv",
    ".npz": "npz",
    ".pkl": "pkl",
    ".motion": "protomotions",
    ".pt": "protomotions",
    ".onnx": "onnx",
}
_LIBRARY_SUFFIXES = (".pt", PACKED_SUFFIX)
# Work is counted in bytes of file. Workers take a second or two to start, in which one core reads about this many.
_MIN_PARALLEL_WORK = 128 * 2**20
_WORK_PER_FILE = 200_000
_BYTES_PER_SHARD = 256 * 2**20
_HEADS_PER_BATCH = 1024

_Member = Recording | StoredClip
"""A clip of a file: as recorded, or ready to play if the file is a packed library."""


@dataclass
class Findings:
    """The clips and the problems that were found in a set of paths."""

    clips: list[StoredClip] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """A message for each file, or clip of a library file, that cannot be used."""
    passed_over: list[Path] = field(default_factory=list)
    """Files in folders that are something else, such as checkpoints and packed copies of the clips."""
    names: set[str] = field(default_factory=set)
    """The names of all clips that were found, whether selected or not."""
    excluded: set[str] = field(default_factory=set)
    """The digests of the clips that were excluded by name."""

    def add(self, other: "Findings") -> None:
        self.clips += other.clips
        self.problems += other.problems
        self.passed_over += other.passed_over
        self.names |= other.names
        self.excluded |= other.excluded

    @contextmanager
    def collect_problems(self, source: object) -> Iterator[None]:
        try:
            with error_context(source):
                yield
        except InputError as error:
            self.problems.append(" ".join(str(error).splitlines()))


class _Task(NamedTuple):
    """One file, which is opened once however many entries take clips from it."""

    sources: list[Source]
    name: str
    shard: slice = slice(None)
    """This task's clips of a large library file."""


class _Packing(NamedTuple):
    """What the clips of one packed library have in common."""

    joint_names: tuple[str, ...] = ()
    to_recheck: frozenset[str] = frozenset()
    """The digests of the clips that `_to_recheck` suspects of a start glitch or a misplacement."""


def load_library(
    sources: list[Source], problems: list[str], options: ReadOptions, *, skip_bad: bool = False
) -> MotionLib:
    """Loads the distinct clips of the sources. `problems` are the errors that `find_sources` returned."""
    library = None if problems else _open_whole_pack([it for it in sources if not it.is_passed_over], options)
    if library is None:
        found = read_sources(sources, problems, options)
        if not (skip_bad and found.clips):
            refuse_files(found.problems, bool(found.clips))
        if found.problems:
            options.selection.check_against(found.names)
        library = MotionLib(found.clips, options.control_fps)
        library.skipped = tuple(found.problems)
    library.inputs = tuple(source.path for source in sources if not source.is_passed_over)
    return library


def read_sources(sources: list[Source], problems: list[str], options: ReadOptions) -> Findings:
    found = Findings(problems=list(problems), passed_over=[it.path for it in sources if it.is_passed_over])
    for part in _run(_plan([it for it in sources if not it.is_passed_over]), options):
        found.add(part)
    found.problems = list(dict.fromkeys(found.problems))
    found.clips = _with_distinct_names([clip for clip in found.clips if clip.info.digest not in found.excluded])
    if not found.problems:
        options.selection.check_against(found.names)
        if not found.clips:
            raise InputError(_no_clips_message(found))
    return found


def _no_clips_message(found: Findings) -> str:
    if found.names:
        return "--only and --exclude leave no clips; widen them"
    if libraries := [path for path in found.passed_over if path.suffix.lower() == PACKED_SUFFIX]:
        return f"there are no clip files; to read {libraries[0]}, give its own path"
    return "there are no clips to score: the lists are empty, or the folders hold other files; give at least one clip"


def _open_whole_pack(sources: list[Source], options: ReadOptions) -> MotionLib | None:
    """Opens a single packed library without reading its frames, or returns None if any clip has to change."""
    if len(sources) != 1 or sources[0].path.suffix.lower() != PACKED_SUFFIX:
        return None
    (source,) = sources
    if options.selection != Selection() or source.entry != Entry():
        return None
    with error_context(source.path):
        file = _open_packed(source.path, options)
        if not _is_unchanged(source, file.joint_names, options):
            return None
        packing = _Packing(file.joint_names, _to_recheck(file, range(len(file.clips))))
        ids = [motion_id for motion_id, clip in enumerate(file.clips) if clip.digest in packing.to_recheck]
        suspects = dict(zip(ids, file.read(ids), strict=True))
    try:
        rechecked = {motion_id: _stored(clip, packing, source, options) for motion_id, clip in suspects.items()}
    except InputError:  # `read_sources` lists every such clip, and can go on without them.
        return None
    library = file.library({i: clip for i, clip in rechecked.items() if clip is not suspects[i]})
    # Saved rollouts can be identical, as when two clips begin alike. `read_sources` merges those.
    return library if len({clip.digest for clip in library.clips}) == len(library) else None


def _open_packed(path: Path, options: ReadOptions) -> packed.PackedFile:
    file = packed.PackedFile(path)
    if file.fps != options.control_fps:
        raise InputError(
            f"it is packed at {file.fps:g} Hz and the control rate is {options.control_fps:g} Hz; "
            f"pack its clips again with --control-fps {options.control_fps:g}"
        )
    return file


def _to_recheck(file: packed.PackedFile, motion_ids: Sequence[int]) -> frozenset[str]:
    """Returns the digests of the clips whose first frames show a glitch, or suggest that they are off the floor.

    Only format version 1 was packed without these checks. Clips without a `reading` are rollouts or demo clips,
    and are not checked.
    """
    ids = np.array([i for i in motion_ids if file.version == 1 and file.clips[i].reading], int)
    suspects: list[int] = []
    for start in range(0, len(ids), _HEADS_PER_BATCH):
        batch = ids[start : start + _HEADS_PER_BATCH]
        heads = file.heads(batch.tolist(), defects.head_length(file.fps))
        with np.errstate(all="ignore"):  # These frames are not yet checked against their digests.
            has_glitch = defects.start_jumps(heads, file.steps[batch] + 1, file.fps).any(axis=(1, 2))
            has_defects = np.array([bool(file.clips[i].defects) for i in batch])
            suspects += batch[has_glitch | (has_defects & defects.may_be_misplaced(heads[:, 0]))].tolist()
    return frozenset(file.clips[i].digest for i in suspects)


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
    work = sum(_WORK_PER_FILE + _size(path) for path in paths if path.suffix.lower() != PACKED_SUFFIX)
    if len(tasks) < 2 or work < _MIN_PARALLEL_WORK:
        return [_read_all(tasks, options)]
    # Unlike multiprocessing, joblib neither forks a process that may hold CUDA nor runs the user's script again.
    import joblib

    # Many batches balance the workers' load, but each batch has the cost of pickling the robot.
    size = max(1, min(64, len(tasks) // (4 * joblib.cpu_count())))
    batches = (joblib.delayed(_read_all)(tasks[i : i + size], options) for i in range(0, len(tasks), size))
    with joblib.parallel_config("loky", idle_worker_timeout=5):
        return joblib.Parallel(n_jobs=-1, batch_size=1, max_nbytes=None)(batches)


def _read_all(tasks: list[_Task], options: ReadOptions) -> Findings:
    found = Findings()
    for task in tasks:
        with found.collect_problems(task.sources[0].path):
            _read(task, options, found)
    return found


def _read(task: _Task, options: ReadOptions, found: Findings) -> None:
    path, sources, selection = task.sources[0].path, task.sources, options.selection
    is_needed = True
    if path.suffix.lower() not in _LIBRARY_SUFFIXES and not is_lerobot_dataset(path):
        # Files are selected before they are read, so that a bad file can be excluded and `only` skips the others.
        found.names.update(it.entry.name or task.name for it in sources)
        sources = [it for it in sources if selection.needs(it.entry.name or task.name)]
        is_needed = any(selection.includes(it.entry.name or task.name) for it in sources)
        if not sources:
            return
    try:
        members, packing = _members(path, sources, options, found)
    except (InputError, OSError, UnicodeDecodeError) as error:
        if isinstance(error, NotAClipError) and not any(source.is_named for source in sources):
            found.passed_over.append(path)
        elif is_needed:
            raise
        return

    for source, member in _wanted(members, sources, task.shard, found):
        own_names = _names_of(member)
        names = [source.entry.name] if source.entry.name else own_names or [task.name]
        found.names.update(names)
        if selection.excludes(*names):
            with suppress(InputError):  # An unreadable clip has no duplicates to exclude.
                found.excluded.add(_stored(member, packing, source, options).info.digest)
        elif selection.includes(*names):
            with found.collect_problems(f"{path}, clip {own_names[0]}" if own_names else path):
                clip = _stored(member, packing, source, options)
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


def _members(
    path: Path, sources: list[Source], options: ReadOptions, found: Findings
) -> tuple[Sequence[_Member], _Packing]:
    """Reads a file's clips. From a packed library it reads only those that the sources and the selection need."""
    suffix = path.suffix.lower()
    if suffix == PACKED_SUFFIX:
        file = _open_packed(path, options)
        listed, is_renamed = {it.entry.clip for it in sources}, any(it.entry.name for it in sources)
        ids = []
        for motion_id, clip in enumerate(file.clips):
            names = clip.name, *clip.aliases
            if None in listed and not is_renamed:
                found.names.update(names)
            if not listed.isdisjoint(names) or (None in listed and (is_renamed or options.selection.needs(*names))):
                ids.append(motion_id)
        return file.read(ids), _Packing(file.joint_names, _to_recheck(file, ids))
    reader = ("lerobot" if is_lerobot_dataset(path) else "sonic") if path.is_dir() else _READERS.get(suffix)
    if reader is None:
        raise InputError(f"its format is not supported; convert it to one of {', '.join(_READERS)}")
    return importlib.import_module(f"motion_lib.formats.{reader}").read(path, options), _Packing()


def _names_of(member: _Member) -> list[str]:
    """Returns a clip's names within a library file, or none for a file of one clip."""
    if isinstance(member, StoredClip):
        return [member.info.name, *member.info.aliases]
    return [] if member.name is None else [member.name]


def _stored(member: _Member, packing: _Packing, source: Source, options: ReadOptions) -> StoredClip:
    if isinstance(member, Recording):
        return _from_recording(member, source, options)
    if _is_unchanged(source, packing.joint_names, options):
        if member.info.digest not in packing.to_recheck:
            return member
        defects.check_placement([member.qpos], options.skeleton, is_recentred=True)
        if defects.find_start_glitch(Clip(member.info.name, member.qpos, options.control_fps)) is None:
            return member
        if source.stated.trim_start == 0:
            return member._replace(info=replace(member.info, entry=Entry(clip=member.info.name, trim_start=0)))
    fields = {"qvel": member.qvel, "name": member.info.name, "weight": member.weight}
    recording = Recording.from_qpos("packed", member.qpos, options.control_fps, packing.joint_names, **fields)
    stored = _from_recording(recording, source, options)
    return stored._replace(info=replace(stored.info, aliases=member.info.aliases))


def _from_recording(recording: Recording, source: Source, options: ReadOptions) -> StoredClip:
    read = interpret(recording, source, options)
    clip, found = defects.without_start_glitch(read.clip, options.skeleton, read.relied_on.trim_start)
    if read.relied_on.frame_per_step:
        clip = replace(clip, fps=options.control_fps, qvel=clip.velocities())
    stored = StoredClip.of(clip, options.control_fps, found)
    info = replace(stored.info, reading=read.reading, entry=Entry(clip=recording.name).with_defaults(read.relied_on))
    return stored._replace(info=info, weight=recording.weight)


def _with_distinct_names(clips: list[StoredClip]) -> list[StoredClip]:
    """Renames different clips that share a name, as those from library files and lists can."""
    paths = {(clip.info.name, clip.info.digest): clip.info.source or Path() for clip in reversed(clips)}
    keys = list(paths)[::-1]
    wanted = [(name, (*paths[name, digest].parts, name)) for name, digest in keys]
    names = dict(zip(keys, distinct_names(wanted), strict=True))
    renamed = ((clip, names[clip.info.name, clip.info.digest]) for clip in clips)
    return [it if name == it.info.name else it._replace(info=replace(it.info, name=name)) for it, name in renamed]
