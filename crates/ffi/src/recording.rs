//! Records the calls of the group that a thread has open.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::time::Duration;

use comm::Communicator;

use crate::Status;
use crate::error::{CError, Outcome, catch_panic};
use crate::group::{CommGroup, assign_threads, run_on_threads};
use crate::handles::Handle;
use crate::operation::Operation;

/// Work that may wait for other ranks, such as creating a communicator.
pub type Job = Box<dyn FnOnce() -> Outcome + Send>;

#[derive(Default)]
struct Recording {
    parts: Vec<CommGroup>,
    jobs: Vec<Job>,
    first_error: Option<CError>,
    timeout: Option<Duration>,
}

// Neither has a destructor, so groups still work in `atexit` handlers and C++ static destructors.
thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static RECORDING: ManuallyDrop<RefCell<Recording>> = const {
        let empty = Recording { parts: Vec::new(), jobs: Vec::new(), first_error: None, timeout: None };
        ManuallyDrop::new(RefCell::new(empty))
    };
}

fn with<T>(change: impl FnOnce(&mut Recording) -> T) -> T {
    RECORDING.with(|recording| change(&mut recording.borrow_mut()))
}

/// Whether this thread has an open group.
#[inline]
pub fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Opens a group on this thread, which may be inside another.
pub fn open() {
    DEPTH.set(DEPTH.get() + 1);
}

/// Runs `body` as the exported `function`. If it fails, so does the open group, if there is one.
#[inline(always)]
pub fn group_entry(function: &str, body: impl FnOnce() -> Outcome) -> Status {
    match catch_panic(body) {
        Ok(()) => Status::SUCCESS,
        Err(error) => fail_group(error.context(function)),
    }
}

#[cold]
fn fail_group(error: CError) -> Status {
    if is_open() {
        let first_error =
            error.context("the group sends nothing, since one of its calls was refused");
        with(|recording| _ = recording.first_error.get_or_insert(first_error));
    }
    error.report()
}

/// Fails if this thread has an open group.
pub fn reject_in_group() -> Outcome {
    if is_open() { Err(CError::usage("this call cannot be part of a group")) } else { Ok(()) }
}

/// Adds `operation` to the open group.
#[inline(never)]
pub(crate) fn add<B: Send + 'static>(
    handle: Handle,
    comm: &Communicator,
    operation: Operation<B>,
) -> Outcome {
    with(|Recording { parts, .. }| {
        let index = parts.iter().position(|part| part.handle() == handle).unwrap_or_else(|| {
            parts.push(CommGroup::new(handle, comm));
            parts.len() - 1
        });
        parts[index].group.add(operation.call)?;
        parts[index].envelopes.extend(operation.envelope);
        Ok(())
    })
}

/// Gives all calls of the open group `timeout`.
pub fn set_timeout(timeout: Duration) -> Outcome {
    if !is_open() {
        return Err(no_open_group());
    }
    with(|recording| recording.timeout = Some(timeout));
    Ok(())
}

fn no_open_group() -> CError {
    CError::usage("this thread has no open group")
}

/// Whether the open group has jobs, which have therefore not begun.
pub fn has_jobs() -> bool {
    with(|recording| !recording.jobs.is_empty())
}

/// Runs `job`, or leaves it to the end of the open group, whose jobs all run at the same time.
pub fn submit_job(job: Job) -> Outcome {
    if !is_open() {
        return job();
    }
    with(|recording| recording.jobs.push(job));
    Ok(())
}

/// Closes the innermost group. If that was the outermost, this runs its jobs and returns its calls,
/// unless `validate` fails or one of the calls was rejected. `find` looks up a communicator.
pub fn close<T, C: Deref<Target = Communicator>>(
    validate: impl FnOnce() -> Outcome<T>,
    find: impl Fn(Handle) -> Outcome<C>,
) -> Outcome<(T, Vec<CommGroup>)> {
    let depth = DEPTH.get().checked_sub(1);
    DEPTH.set(depth.ok_or_else(no_open_group)?);
    let Recording { mut parts, jobs, first_error, timeout } = with(|recording| {
        if is_open() {
            Recording { first_error: recording.first_error.clone(), ..Recording::default() }
        } else {
            std::mem::take(recording)
        }
    });
    if let Some(error) = first_error {
        return Err(error);
    }
    let validated = validate()?;
    assign_threads(&mut parts)?;
    if let Some(timeout) = timeout {
        for part in &mut parts {
            part.group.set_timeout(timeout)?;
        }
    }
    for part in &parts {
        let comm = find(part.handle())?;
        // If one communicator is known to have failed, do not start the calls on the others.
        if parts.len() > 1 {
            comm.status()?;
        }
    }
    if !jobs.is_empty() {
        run_on_threads(jobs).into_iter().collect::<Outcome>()?;
    }
    Ok((validated, parts))
}
