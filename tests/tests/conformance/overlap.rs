//! Collectives that run at once: that they do, that their results are those of calls made one by
//! one, and that errors still name the right call and rank.

use std::ffi::OsString;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use comm::ReduceOp::Sum;
use comm::{Communicator, DataType, ErrorKind, Group, RawBuffer, op};
use fastrand::Rng;
use iccl_tests::fabric::{PROVIDERS, forced};
use iccl_tests::{Hosts, Job, Rig, as_rank, is_full, on_every_rig};

on_every_rig! {
    random_calls_give_the_results_of_calls_made_one_by_one,
    a_call_finishes_before_its_peer_makes_the_next,
    a_mismatch_deep_in_a_group_shows_both_calls,
    a_timeout_names_the_oldest_call_and_the_absent_rank,
}

fn job(size: usize, program: Vec<OsString>) -> Job {
    Job::new(size, program).env("INFINICCL_TIMEOUT", "60")
}

fn passes_on_hosts(program: Vec<OsString>, placement: &[usize]) {
    let hosts = Hosts::new(*placement.iter().max().unwrap() as u8 + 1);
    hosts.start(&job(placement.len(), program), placement).wait().assert_success();
}

/// Memory that several calls may use, and that a test may watch while they do.
struct Words(Vec<AtomicU32>);

impl Words {
    fn new(values: impl IntoIterator<Item = u32>) -> Self {
        Self(values.into_iter().map(AtomicU32::new).collect())
    }

    /// Each caller waits for its calls before it drops `self`.
    fn part(&self, range: Range<usize>) -> RawBuffer {
        let words = &self.0[range];
        // SAFETY: the words are writable through a shared reference, and outlive the calls.
        unsafe { RawBuffer::new(words.as_ptr().cast_mut().cast(), words.len(), DataType::U32) }
    }

    fn values(&self) -> impl Iterator<Item = u32> {
        self.0.iter().map(|word| word.load(Relaxed))
    }
}

/// The last rank makes no call until the others have received all broadcasts, each of which comes
/// after an all-reduce that needs that rank. No broadcast of `roots` passes through it.
fn broadcasts_between_all_reduces(roots: &'static [usize]) -> Vec<OsString> {
    const PAIRS: usize = 50;
    as_rank(move || {
        let world = Communicator::world().unwrap();
        let (rank, last) = (world.rank(), world.size() - 1);
        let root = |pair: usize| roots[pair % roots.len()];
        let sums = Words::new([1; PAIRS]);
        let news = Words::new((0..PAIRS).map(|pair| u32::from(root(pair) == rank)));
        let mut group = world.group();
        for pair in 0..PAIRS {
            group.add(op::all_reduce_in_place(sums.part(pair..pair + 1), Sum)).unwrap();
            group.add(op::broadcast_in_place(news.part(pair..pair + 1), root(pair))).unwrap();
        }
        if rank == last {
            (0..last).for_each(|peer| _ = world.run(op::recv(&mut [0_u8], peer, 0)).unwrap());
        }
        let request = group.start().unwrap();
        if rank != last {
            let deadline = Instant::now() + Duration::from_secs(50);
            while news.values().any(|value| value != 1) {
                assert!(Instant::now() < deadline, "{:?}", Vec::from_iter(news.values()));
                thread::sleep(Duration::from_millis(1));
            }
            world.run(op::send(&[0_u8], last, 0)).unwrap();
        }
        request.wait().unwrap();
        assert!(sums.values().all(|sum| sum as usize == world.size()));
        assert!(news.values().all(|value| value == 1));
    })
}

#[test]
#[ignore = "needs root"]
fn calls_overtake_one_that_waits_on_4_hosts() {
    passes_on_hosts(broadcasts_between_all_reduces(&[0, 2]), &[0, 1, 2, 3]);
}

#[test]
#[ignore = "needs root"]
fn calls_overtake_one_that_waits_on_hosts_of_2_and_2() {
    passes_on_hosts(broadcasts_between_all_reduces(&[0]), &[0, 0, 1, 1]);
}

#[test]
fn calls_overtake_one_that_waits_over_tcp() {
    let job = job(3, broadcasts_between_all_reduces(&[0, 1]));
    // In a sliced all-reduce, every rank sends again after it has heard from all others.
    Rig::Tcp.start(&job.env("INFINICCL_ALGORITHMS", "all_reduce=sliced")).wait().assert_success();
}

/// A collective on [`Words`], which all ranks agree on but for its offsets.
#[derive(Clone, Copy)]
struct RandomCall {
    kind: usize,
    /// The length of the larger buffer.
    len: usize,
    root: usize,
    input: usize,
    output: usize,
}

impl RandomCall {
    fn add_to(self, group: &mut Group<'static>, words: &Words, size: usize) {
        let Self { kind, len, root, .. } = self;
        let count = if kind < 4 { len } else { len / size };
        let input = |blocks| words.part(self.input..self.input + blocks * count);
        let output = |blocks| words.part(self.output..self.output + blocks * count);
        match kind {
            0 => group.add(op::all_reduce(input(1), output(1), Sum)),
            1 => group.add(op::all_reduce_in_place(output(1), Sum)),
            2 => group.add(op::reduce(input(1), output(1), Sum, root)),
            3 => group.add(op::broadcast_in_place(output(1), root)),
            4 => group.add(op::all_gather(input(1), output(size))),
            5 => group.add(op::gather(input(1), output(size), root)),
            6 => group.add(op::scatter(input(size), output(1), root)),
            7 => group.add(op::reduce_scatter(input(size), output(1), Sum)),
            8 => group.add(op::all_to_all(input(size), output(size))),
            _ => group.add(op::barrier()),
        }
        .unwrap();
    }
}

/// Runs `calls` random collectives on `slots` buffers of `slot_len` words, first one by one
/// and then in groups that each rank cuts for itself. The fewer slots, the more calls depend on
/// others.
fn run_random_calls(world: &Communicator, seed: u64, calls: usize, slots: usize, slot_len: usize) {
    let (rank, size) = (world.rank(), world.size());
    let (mut shared, mut own) = (Rng::with_seed(seed), Rng::with_seed(seed << 8 | rank as u64));
    let draw = |_| {
        let len = shared.usize(..=slot_len) >> [0, 0, 2, 6][shared.usize(..4)];
        let input = own.usize(..slots);
        let output = (input + own.usize(1..slots)) % slots;
        let (kind, root) = (shared.usize(..10), shared.usize(..size));
        RandomCall { kind, len, root, input: input * slot_len, output: output * slot_len }
    };
    let calls: Vec<_> = (0..calls).map(draw).collect();
    let factor = own.u32(..) | 1;
    let [expected, found] = [(); 2]
        .map(|()| Words::new((1..=slots * slot_len).map(|at| factor.wrapping_mul(at as u32))));
    let group_of = |calls: &[RandomCall], words| {
        let mut group = world.group();
        calls.iter().for_each(|call| call.add_to(&mut group, words, size));
        group
    };

    calls.chunks(1).for_each(|call| _ = group_of(call, &expected).run().unwrap());
    let (longest, blocks) = ([1, 8, calls.len(), calls.len()][own.usize(..4)], own.bool());
    let (mut rest, mut requests) = (&calls[..], Vec::new());
    while !rest.is_empty() {
        let len = own.usize(longest.div_ceil(2)..=longest).min(rest.len());
        let group = group_of(rest.split_off(..len).unwrap(), &found);
        if blocks { _ = group.run().unwrap() } else { requests.push(group.start().unwrap()) }
    }
    requests.into_iter().for_each(|request| _ = request.wait().unwrap());
    assert!(found.values().eq(expected.values()), "rank {rank} differs with the seed {seed}");
}

fn random_calls() -> Vec<OsString> {
    as_rank(|| {
        let world = Communicator::world().unwrap();
        let shapes = [(300, 300, 40), (60, 5, 2000), (60, 20, 5000), (20, 3, 150_000)];
        let seeds = if is_full() { 200 } else { 4 };
        for (seed, (calls, slots, slot_len)) in (0..seeds).zip(shapes.into_iter().cycle()) {
            run_random_calls(&world, seed, calls, slots, slot_len);
        }
    })
}

fn random_calls_give_the_results_of_calls_made_one_by_one(rig: &Rig) {
    let job = job(5, random_calls()).limit(Duration::from_secs(600));
    rig.start(&job).wait().assert_success();
}

#[test]
#[ignore = "needs root"]
fn random_calls_on_hosts_of_2_and_2_with_a_long_path() {
    let job = job(4, random_calls()).env("INFINICCL_NETWORK_PATH", "20ms,1Gbit");
    let hosts = Hosts::new(2);
    hosts.start(&job.limit(Duration::from_secs(600)), &[0, 0, 1, 1]).wait().assert_success();
}

#[test]
#[ignore = "needs libfabric"]
fn random_calls_over_libfabric() {
    let job = job(3, random_calls()).env("INFINICCL_ALGORITHMS", "all_reduce=sliced");
    forced(job.limit(Duration::from_secs(600)), PROVIDERS[0]).run().assert_success();
}

/// The second call's messages are still in the transport when the first has to finish.
fn a_call_finishes_before_its_peer_makes_the_next(rig: &Rig) {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        world.barrier().unwrap();
        let mut large = vec![world.rank() as u8; 16 << 20];
        if world.rank() == 0 {
            let first = world.start(op::all_reduce_in_place(vec![1_u32], Sum)).unwrap();
            let second = world.start(op::broadcast_in_place(large, 0)).unwrap();
            assert!((0..200).all(|_| !second.is_done()));
            world.run(op::send(&[0_u8], 1, 0)).unwrap();
            assert_eq!(first.wait().unwrap(), [2]);
            world.run(op::send(&[0_u8], 1, 0)).unwrap();
            second.wait().unwrap();
        } else {
            world.run(op::recv(&mut [0_u8], 0, 0)).unwrap();
            world.all_reduce_in_place(&mut [1_u32], Sum).unwrap();
            world.run(op::recv(&mut [0_u8], 0, 0)).unwrap();
            world.broadcast_in_place(&mut large, 0).unwrap();
            assert!(large == vec![0; large.len()]);
        }
    });
    rig.start(&job(2, program)).wait().assert_success();
}

/// All ranks wait for each other in the call that differs, and run on for longer than the status
/// table remembers.
fn a_mismatch_deep_in_a_group_shows_both_calls(rig: &Rig) {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        let mut group = world.group();
        for call in 0..200 {
            match call {
                70 if world.rank() == 1 => group.add(op::broadcast_in_place(vec![0_u32], 0)),
                _ => group.add(op::all_reduce_in_place(vec![0_u32], Sum)),
            }
            .unwrap();
        }
        let error = group.run().unwrap_err();
        let text = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{text}");
        assert!(["#70", "broadcast", "all_reduce"].iter().all(|it| text.contains(it)), "{text}");
    });
    rig.start(&job(4, program)).wait().assert_success();
}

fn a_timeout_names_the_oldest_call_and_the_absent_rank(rig: &Rig) {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        world.barrier().unwrap();
        let error = if world.rank() == 1 {
            world.run(op::recv(&mut [0_u8], 0, 0)).unwrap_err()
        } else {
            let mut group = world.group();
            (0..200).for_each(|_| group.add(op::all_reduce_in_place(vec![0_u32], Sum)).unwrap());
            group.set_timeout(Duration::from_millis(500)).unwrap();
            group.run().unwrap_err()
        };
        assert_eq!((error.kind(), error.culprit()), (ErrorKind::Timeout, Some(1)), "{error}");
        assert!(error.to_string().contains(" in all_reduce #1;"), "{error}");
    });
    rig.start(&job(2, program)).wait().assert_success();
}
