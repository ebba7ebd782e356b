//! Checks how calls interact with a program's own work on NVIDIA GPUs. Start it as the ranks of a
//! job. With `--groups`, it checks many communicators instead. With `--only NAME`, it runs the checks
//! whose names start with that. If some ranks have no GPU, it runs only the check that needs those.

mod beside_cpus;
mod gpu;
mod groups;
mod messages;
mod replays;
mod reproducible;
mod scaled;
mod scans;

use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use comm::ReduceOp::{Max, Sum};
use comm::{Communicator, DeviceBuffer, ErrorKind, op};
use iccl_tests::conformance::Failure;

use self::gpu::Gpu;

type Checked<T = ()> = Result<T, Failure>;

/// More than one round on the staged path.
const COUNT: usize = 3_000_001;
const DELAY: Duration = Duration::from_millis(300);
const GO_AHEAD: u32 = 9;

type Check = fn(&Communicator, &Gpu) -> Checked<String>;

const CHECKS: &[(&str, Check)] = &[
    ("cudarc's slices", slices),
    ("a slow kernel on the input", slow_kernel),
    ("cudaFree while a peer is late", |comm, gpu| {
        let spare = DeviceBuffer::<u8>::zeroed(comm.device(), 1 << 20)?;
        while_peers_are_late(comm, gpu, || {
            drop(spare);
            Ok(())
        })
    }),
    ("a first launch while a peer is late", |comm, gpu| {
        let mut spare = DeviceBuffer::zeroed(comm.device(), 1000)?;
        while_peers_are_late(comm, gpu, || gpu.fill_slowly(&mut spare, 1.0, Duration::ZERO))
    }),
    ("two streams", two_streams),
    ("two communicators in opposite orders", opposite_orders),
    ("graph capture", graph),
    ("replays among other calls", replays::order),
    ("a root that replays ahead", replays::root_ahead),
    ("replays that differ", replays::mismatch),
    ("a replay that a rank misses", replays::timeout),
    ("a hundred small calls in a graph", replays::many_calls),
    ("reproducible reductions in a graph", reproducible::graph),
    ("the reduce kernel's partial results", reproducible::partial_results),
    ("scaled sums in a graph", scaled::graph),
    ("scans in a graph", scans::graph),
    ("staged messages in a graph", messages::graph),
    ("an abort while a graph lives", abort),
];

fn main() -> ExitCode {
    run().map_or_else(
        |failure| {
            eprint!("{}", format!("iccl-streams: {failure}\n").as_str());
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Checked {
    comm::init_logging()?;
    let comm = Communicator::world()?;
    let say = |line: String| (comm.rank() == 0).then(|| println!("{line}"));
    say(format!("path: {}", comm.device_path().unwrap_or_default()));
    let mut has_gpu = vec![0_u8; comm.size()];
    comm.all_gather(&[u8::from(comm.device().index().is_some())], &mut has_gpu)?;
    let Some(index) = comm.device().index().filter(|_| !has_gpu.contains(&0)) else {
        return beside_cpus::check(&comm);
    };
    let gpu = Gpu::new(index)?;
    let has_groups = std::env::args().any(|argument| argument == "--groups");
    let only = std::env::args().skip_while(|argument| argument != "--only").nth(1);
    let checks = if has_groups { groups::CHECKS } else { CHECKS };
    for (name, check) in checks.iter().filter(|it| it.0.starts_with(only.as_deref().unwrap_or("")))
    {
        let status = check(&comm, &gpu)
            .map_err(|failure| format!("rank {}, {name}: {failure}", comm.rank()))?;
        comm.barrier()?;
        say(format!("{name}: {status}"));
    }
    Ok(())
}

/// The sum of `base + rank` over the ranks.
fn sum(comm: &Communicator, base: usize) -> f32 {
    (0..comm.size()).map(|rank| base + rank).sum::<usize>() as f32
}

fn filled(comm: &Communicator, base: usize, len: usize) -> comm::Result<DeviceBuffer<f32>> {
    DeviceBuffer::from_slice(comm.device(), &vec![(base + comm.rank()) as f32; len])
}

fn expect_all(found: &[f32], expected: f32) -> Checked<String> {
    match found.iter().position(|&it| it != expected) {
        Some(at) => Err(format!("element {at} is {}, but must be {expected}", found[at]).into()),
        None => Ok("right".into()),
    }
}

fn slices(comm: &Communicator, gpu: &Gpu) -> Checked<String> {
    let input = gpu.stream.clone_htod(&vec![comm.rank() as f32; COUNT])?;
    let other = gpu.stream.context().new_stream()?;
    let mut output = other.alloc_zeros::<f32>(COUNT)?;
    comm.all_reduce(&input, &mut output, Sum)?;
    drop(input);
    let found = other.clone_dtoh(&output)?;
    other.synchronize()?;
    comm.status()?;
    expect_all(&found, sum(comm, 0))
}

fn slow_kernel(comm: &Communicator, gpu: &Gpu) -> Checked<String> {
    let mut buffer = filled(comm, 0, COUNT)?;
    gpu.fill_slowly(&mut buffer, (7 + comm.rank()) as f32, DELAY)?;
    comm.run(op::all_reduce_in_place(&mut buffer, Sum).on(gpu.stream()))?;
    comm.synchronize()?;
    expect_all(&buffer.to_vec()?, sum(comm, 7))
}

/// Rank 0's call must return before the others make theirs. It then does `blocking`, which waits
/// for its stream inside the driver.
fn while_peers_are_late(
    comm: &Communicator,
    gpu: &Gpu,
    blocking: impl FnOnce() -> Checked,
) -> Checked<String> {
    let mut buffer = filled(comm, 1, COUNT)?;
    let mut reduce = || comm.run(op::all_reduce_in_place(&mut buffer, Sum).on(gpu.stream()));
    // A vendor's library may wait for its peers in the first call of a kind.
    reduce()?;
    comm.synchronize()?;
    if comm.rank() == 0 {
        reduce()?;
        (1..comm.size()).try_for_each(|peer| comm.send(&[0_u8], peer, GO_AHEAD))?;
        blocking()?;
    } else {
        comm.recv(&mut [0_u8], 0, GO_AHEAD)?;
        thread::sleep(DELAY);
        reduce()?;
    }
    comm.synchronize()?;
    expect_all(&buffer.to_vec()?, sum(comm, 1) * comm.size() as f32)
}

/// A call on the default stream must not reuse the memory of a call that still waits for a kernel.
fn two_streams(comm: &Communicator, gpu: &Gpu) -> Checked<String> {
    let (mut first, mut second) = (filled(comm, 0, COUNT)?, filled(comm, 5, COUNT)?);
    gpu.fill_slowly(&mut first, (2 + comm.rank()) as f32, DELAY)?;
    comm.run(op::all_reduce_in_place(&mut first, Sum).on(gpu.stream()))?;
    comm.all_reduce_in_place(&mut second, Sum)?;
    comm.synchronize()?;
    expect_all(&first.to_vec()?, sum(comm, 2))?;
    expect_all(&second.to_vec()?, sum(comm, 5))
}

/// The driver cannot see what a stream's wait on memory depends on, and may put two streams into
/// one hardware queue. Even then, a wait in one communicator must not block the other's call.
fn opposite_orders(first: &Communicator, gpu: &Gpu) -> Checked<String> {
    const STREAMS: usize = 16;
    let second = first.split(Some(0), 0)?.ok_or("this rank has no part")?;
    let (comms, len) = ([first, &second], 1000);
    for turn in 0..=STREAMS {
        let other = Gpu { stream: gpu.stream.context().new_stream()? };
        let mut buffers = [filled(first, 0, len)?, filled(first, turn, len)?];
        // A vendor's library connects in the first call, and blocks for that.
        let order = if turn > 0 && first.rank() % 2 == 1 { [1, 0] } else { [0, 1] };
        for which in order {
            let stream = [gpu, &other][which].stream();
            comms[which].run(op::all_reduce_in_place(&mut buffers[which], Sum).on(stream))?;
        }
        comms.iter().try_for_each(|comm| comm.synchronize())?;
        expect_all(&buffers[0].to_vec()?, sum(first, 0))?;
        expect_all(&buffers[1].to_vec()?, sum(first, turn))?;
    }
    Ok("right".into())
}

/// A sum, a maximum and an all-to-all must replay on new inputs.
fn graph(comm: &Communicator, gpu: &Gpu) -> Checked<String> {
    const REPLAYS: usize = 20;
    let (len, stream) = (1000 * comm.size(), gpu.stream());
    let mut input = filled(comm, 0, len)?;
    let [mut total, mut top, mut swapped] =
        [filled(comm, 0, len)?, filled(comm, 0, len)?, filled(comm, 0, len)?];
    let mut calls = || {
        comm.run(op::all_reduce(&input, &mut total, Sum).on(stream))?;
        comm.run(op::all_reduce(&input, &mut top, Max).on(stream))?;
        comm.run(op::all_to_all(&input, &mut swapped).on(stream)).map(drop)
    };
    calls()?;
    comm.synchronize()?;
    let graph = gpu.capture(&mut calls)??;
    for base in 1..=REPLAYS {
        input.copy_from_slice(&vec![(base + comm.rank()) as f32; len])?;
        // SAFETY: the buffers are dropped after the graph.
        unsafe { graph.replay() }?;
        comm.status()?;
        expect_all(&total.to_vec()?, sum(comm, base))?;
        expect_all(&top.to_vec()?, (base + comm.size() - 1) as f32)?;
        for (rank, block) in swapped.to_vec()?.chunks(1000).enumerate() {
            expect_all(block, (base + rank) as f32)?;
        }
    }
    Ok(format!("replayed {REPLAYS} times"))
}

/// Rank 0's call waits for the last rank, which aborts. That call and later replays give NaN. The
/// communicator must close while the graph is alive, although NCCL's abort waits for the graph.
fn abort(parent: &Communicator, gpu: &Gpu) -> Checked<String> {
    let comm = parent.split(Some(0), 0)?.ok_or("this rank has no part")?;
    let (input, mut output) = (filled(&comm, 1, COUNT)?, filled(&comm, 0, COUNT)?);
    let reduce = |output: &mut DeviceBuffer<f32>| {
        comm.run(op::all_reduce(&input, output, Sum).on(gpu.stream())).map(drop)
    };
    reduce(&mut output)?;
    comm.synchronize()?;
    let graph = gpu.capture(|| reduce(&mut output))??;
    comm.barrier()?;
    if comm.rank() + 1 == comm.size() {
        thread::sleep(DELAY);
        comm.abort();
    }
    for _ in 0..2 {
        // SAFETY: the buffers are dropped after the graph.
        unsafe { graph.replay() }?;
        if let Some(found) = output.to_vec()?.into_iter().find(|it| it.to_bits() != !0) {
            return Err(format!("a failed call has left {found}").into());
        }
        output.copy_from_slice(&vec![1.0; COUNT])?;
    }
    let kind = comm.status().err().map(|error| error.kind());
    drop(comm);
    drop(graph);
    if kind == Some(ErrorKind::Aborted) {
        Ok("poisoned".into())
    } else {
        Err(format!("{kind:?}").into())
    }
}
