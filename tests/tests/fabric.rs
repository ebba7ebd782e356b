//! libfabric as the transport.

use std::fs;
use std::mem::MaybeUninit;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use comm::rma::{Context, Window};
use comm::{Communicator, Config, ErrorKind, HostBuffer, ReduceOp};
use iccl_tests::conformance::Options;
use iccl_tests::fabric::{Counters, PROVIDERS, StandIn, forced, zero_copy};
use iccl_tests::{Hosts, Job, Outcome, Rig, as_rank, is_full, probe, rma};
use rustix::process::Signal;

fn suite(hosts: &[usize], seed: u64) -> Job {
    let flags =
        Options { seed, hosts: hosts.into(), full: is_full(), ..Options::default() }.to_string();
    let command = [env!("CARGO_BIN_EXE_iccl-conformance")].into_iter().chain(flags.split(' '));
    let limit = Duration::from_secs(if is_full() { 3600 } else { 300 });
    Job::new(hosts.len(), command).env("INFINICCL_TIMEOUT", "60").limit(limit)
}

fn conforms_between_hosts(provider: &str, placement: &[usize]) {
    let job = forced(suite(placement, 400 + provider.len() as u64), provider);
    Hosts::new(2).start(&job, placement).wait().assert_success();
}

#[test]
#[ignore = "needs libfabric and root"]
fn conforms_over_tcp_between_hosts() {
    conforms_between_hosts("tcp", &[0, 1, 1]);
}

#[test]
#[ignore = "needs libfabric and root"]
fn conforms_over_sockets_between_hosts() {
    conforms_between_hosts("sockets", &[0, 1]);
}

/// On an odd number of nodes, one node's part is the only operand of a reduction.
#[test]
#[ignore = "needs libfabric and root"]
fn a_large_all_reduce_in_place_is_right_on_three_hosts() {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        for turn in 0..10 {
            let value = |at: u32, rank: u32| at * (rank + 1) + turn;
            let mut data = Vec::from_iter((0..3 << 18).map(|at| value(at, world.rank() as u32)));
            world.all_reduce_in_place(&mut data, comm::ReduceOp::Sum).unwrap();
            assert!((0..).zip(data).all(|(at, sum)| sum == 6 * at + 3 * turn));
        }
    });
    Hosts::new(3).start(&forced(Job::new(3, program), "tcp"), &[0, 1, 2]).wait().assert_success();
}

#[test]
#[ignore = "needs libfabric and root"]
fn libfabric_may_be_used_between_hosts_only() {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        probe::exercise(&world);
        println!(
            "<loaded {}>",
            fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric")
        );
    });
    let (hosts, both) =
        (Hosts::new(2), |job| forced(job, "tcp").env("INFINICCL_TRANSPORT", "shm,ofi"));
    for (placement, expected) in [([0, 0, 0], "<loaded false>"), ([0, 1, 1], "<loaded true>")] {
        let outcome = hosts.start(&both(Job::new(3, &program)), &placement).wait();
        outcome.assert_success().assert_printed(2, expected);
    }
    hosts.start(&both(suite(&[0, 1, 1], 420)), &[0, 1, 1]).wait().assert_success();
}

#[test]
#[ignore = "needs libfabric"]
fn conforms_under_the_rules_of_other_providers() {
    let job = forced(suite(&[0, 0], 410), "tcp").env("FABRIC_STRICT", "1");
    StandIn::build().under(job).run().assert_success();
}

fn survives_chaos(provider: &str, seed: &str) {
    let rounds = if is_full() { "300" } else { "8" };
    let mut chaos = Command::new(env!("CARGO_BIN_EXE_iccl-chaos"));
    chaos.args([
        "--hosts",
        "--jobs",
        "2",
        "--provider",
        provider,
        "--seed",
        seed,
        "--rounds",
        rounds,
    ]);
    iccl_tests::Running::start([chaos], std::time::Duration::from_secs(1800))
        .wait()
        .assert_success();
}

#[test]
#[ignore = "needs libfabric and root"]
fn survives_a_little_chaos_over_sockets() {
    survives_chaos("sockets", "8000");
}

#[test]
#[ignore = "needs libfabric and root"]
fn survives_a_little_chaos_over_tcp() {
    survives_chaos("tcp", "7000");
}

/// Ranks 0 and 2 are in the middle of a large message from rank 1, and of a large get.
#[test]
#[ignore = "needs libfabric"]
fn a_peer_that_stops_in_mid_transfer_is_named_and_nothing_stays_open() {
    let program = as_rank(|| {
        let with_long_timeout = Communicator::world().unwrap();
        probe::exercise(&with_long_timeout);
        let _opens_the_heap = Window::new(&with_long_timeout, 8).unwrap();
        let before = probe::Holdings::now();
        let comm = Config::new().timeout(Duration::from_secs(2)).world().unwrap();
        let mut bytes = vec![1_u8; 64 << 20];
        let (window, context) =
            (Window::new(&comm, bytes.len()).unwrap(), Context::new(&comm).unwrap());
        let mut step = || match comm.rank() {
            0 => comm.recv(&mut bytes, 1, 0).map(drop),
            1 => comm.send(&bytes, 0, 0),
            _ => context.get(window.at(1, 0), &mut bytes),
        };
        step().unwrap();
        println!("under way");
        let error = std::iter::repeat_with(step).find_map(Result::err).unwrap();
        println!("{:?} {:?}", error.kind(), error.culprit());
        drop((window, context, comm));
        before.assert_regained(0);
    });
    let mut running = Rig::Shm.start(&forced(Job::new(3, program), "tcp"));
    (0..3).for_each(|rank| _ = running.wait_for_output(rank, "under way"));
    running.signal(1, Signal::STOP);
    [0, 2].into_iter().for_each(|rank| running.wait_for_end(rank));
    running.signal(1, Signal::KILL);
    let outcome = running.wait();
    outcome.assert_success_but(&[1]);
    [0, 2].into_iter().for_each(|rank| _ = outcome.assert_printed(rank, "Timeout Some(1)"));
}

#[test]
#[ignore = "needs libfabric and root"]
fn libfabric_is_not_loaded_without_an_active_adapter() {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        probe::exercise(&world);
        rma::check_operations(&world);
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric"));
    });
    let hosts = Hosts::new(2);
    let adapter = "mount -t tmpfs tmpfs /sys/class
        mkdir -p /sys/class/infiniband/mlx5_0/ports/1
        echo '1: DOWN' >/sys/class/infiniband/mlx5_0/ports/1/state";
    hosts.iter().for_each(|host| _ = host.shell(adapter));
    for provider in ["", "tcp"] {
        let job = Job::new(2, &program).env("FI_PROVIDER", provider);
        hosts.start(&job, &[0, 1]).wait().assert_success();
    }
}

/// The adapters exist only in a stand-in for `/sys`, so libfabric cannot use them.
#[test]
#[ignore = "needs libfabric and root"]
fn an_adapter_that_cannot_be_used_gives_tcp_and_one_warning() {
    let program = as_rank(|| {
        comm::init_logging().unwrap();
        for world in [(); 2].map(|()| Communicator::world().unwrap()) {
            probe::exercise(&world.split(Some(0), 0).unwrap().unwrap());
        }
    });
    let hosts = Hosts::new(2);
    let adapter = "mount -t tmpfs tmpfs /sys/class
        mkdir -p /sys/class/infiniband/absent0/ports/1
        echo '4: ACTIVE' >/sys/class/infiniband/absent0/ports/1/state";
    let warnings = |transport: &str| {
        let job = Job::new(2, &program).env("INFINICCL_LOG", "warn");
        let outcome = hosts.start(&job.env("INFINICCL_TRANSPORT", transport), &[0, 1]).wait();
        let printed = outcome.assert_success().to_string();
        Vec::from_iter(printed.lines().filter(|it| it.contains("libfabric")).map(String::from))
    };
    for (host, reason) in [(0, "rank 1 has no active RDMA adapter"), (1, "rank 0 failed: ")] {
        hosts[host].shell(adapter);
        let found = warnings("auto");
        assert!(found.len() == 1 && found[0].contains(reason), "{found:?}");
    }
    assert_eq!(warnings("shm,tcp"), [""; 0]);
}

#[test]
#[ignore = "needs libfabric"]
fn a_provider_that_is_not_there_or_not_everybodys_is_named() {
    let job = forced(
        Job::new(2, as_rank(|| println!("{:?}", Communicator::world().unwrap_err()))),
        "tcp",
    );
    for (provider, kind, phrase) in [
        ("absent", ErrorKind::Unsupported, "FI_PROVIDER=\"absent\""),
        ("sockets", ErrorKind::Mismatch, "rank 1 has sockets"),
    ] {
        let running = Rig::Shm.start_with(&job, |rank, mut command| {
            command.env("FI_PROVIDER", ["tcp", provider][rank]);
            command
        });
        let outcome = running.wait();
        outcome.assert_success().assert_printed(0, &format!("{kind:?}")).assert_printed(0, phrase);
    }
}

/// The receiver is busy in another communicator, and the sender has exited by the time it receives.
#[test]
#[ignore = "needs libfabric"]
fn a_small_send_needs_no_call_of_its_receiver_and_outlives_its_sender() {
    let program = as_rank(|| {
        let [comm, aside] = [(); 2].map(|()| Communicator::world().unwrap());
        let mut message = vec![7_u8; 256 << 10];
        if comm.rank() == 0 {
            comm.send(&message, 1, 0).unwrap();
            drop(comm);
            return aside.barrier().unwrap();
        }
        aside.barrier().unwrap();
        message.fill(0);
        comm.recv(&mut message, 0, 0).unwrap();
        assert!(message.iter().all(|&byte| byte == 7));
    });
    PROVIDERS
        .iter()
        .for_each(|provider| _ = forced(Job::new(2, &program), provider).run().assert_success());
}

#[test]
#[ignore = "needs libfabric"]
fn loading_it_leaves_the_signal_handlers_alone() {
    let program = as_rank(|| {
        let handler = |signal| {
            let mut action = MaybeUninit::<libc::sigaction>::zeroed();
            // SAFETY: this only reads the handler, into zeros that are valid as they are.
            unsafe {
                (
                    libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr()),
                    action.assume_init().sa_sigaction,
                )
            }
        };
        let before = Vec::from_iter((1..32).map(handler));
        probe::exercise(&Communicator::world().unwrap());
        assert_eq!(Vec::from_iter((1..32).map(handler)), before);
    });
    forced(Job::new(2, program), "tcp").run().assert_success();
}

/// Two ranks of `program` on the provider `tcp`, which log their counters.
fn counted(program: impl FnOnce()) -> Job {
    forced(Job::new(2, as_rank(program)), "tcp").env("INFINICCL_LOG", "info")
}

fn run_strictly(job: &Job) -> Outcome {
    StandIn::build().under(job.clone()).env("FABRIC_STRICT", "1").run()
}

#[test]
#[ignore = "needs libfabric and root"]
fn a_large_all_gather_copies_next_to_nothing() {
    let job = counted(zero_copy::all_gather_64_mib);
    zero_copy::assert_few_copies(&Hosts::new(2).start(&job, &[0, 1]).wait());
}

#[test]
#[ignore = "needs libfabric"]
fn a_host_buffer_is_registered_once_and_a_reduction_reads_its_operands_in_place() {
    const BYTES: usize = 1 << 20;
    let job = counted(|| {
        let (comm, mut buffer) =
            (zero_copy::world(), HostBuffer::<u64>::zeroed(BYTES / 8).unwrap());
        (0..20).for_each(|_| comm.all_reduce_in_place(&mut buffer, ReduceOp::Sum).unwrap());
    });
    let counters = Counters::of(job.run().assert_success(), 0);
    // The operands, which are a quarter of the bytes, arrive in bounce buffers.
    assert_eq!(counters.get("zero_copy"), 20 * 2 * BYTES * 3 / 4, "{counters:?}");
    assert!(counters.get("copied") < BYTES && counters.get("registrations") < 20, "{counters:?}");
}

#[test]
#[ignore = "needs libfabric"]
fn several_chunks_are_read_at_once() {
    let job = counted(|| {
        zero_copy::all_gather(&zero_copy::world(), &mut vec![0; 16 << 20], 0);
        assert!(StandIn::counter("most_held").load(SeqCst) > 1);
    });
    StandIn::build().under(job).env("FABRIC_DELAY_MS", "10").run().assert_success();
}

#[test]
#[ignore = "needs libfabric"]
fn read_only_memory_is_copied_if_it_cannot_be_registered() {
    let job = counted(zero_copy::send_from_read_only_memory);
    let [failures, strict_failures] = [job.run(), run_strictly(&job)]
        .map(|outcome| Counters::of(outcome.assert_success(), 0).get("failed_registrations"));
    // Each of the message's two fragments tries once, and so does the broadcast.
    assert_eq!((failures, strict_failures), (0, 3));
}

#[test]
#[ignore = "needs libfabric"]
fn data_moves_if_either_rank_or_both_can_register_nothing_more() {
    let job = counted(|| {
        zero_copy::move_data_under_a_limit(|comm| {
            if std::env::var("LIMITED").unwrap().contains(&comm.rank().to_string()) {
                StandIn::counter("max_locked_bytes").store(0, SeqCst);
            }
        });
    });
    for ranks in ["0", "0 1"] {
        let outcome = run_strictly(&job.clone().env("LIMITED", ranks));
        let counters = Counters::of(outcome.assert_success(), 0);
        assert!(counters.get("zero_copy") == 0 && counters.get("failed_registrations") > 0);
    }
}

#[test]
#[ignore = "needs libfabric"]
fn no_registration_outlives_the_memory_or_the_call_that_it_was_for() {
    let job = counted(|| {
        const BYTES: usize = 8 << 20;
        let (comm, locked) = (zero_copy::world(), StandIn::counter("locked_bytes"));
        let most = locked.load(SeqCst) + BYTES as i64;
        zero_copy::all_gather(&comm, &mut vec![0; BYTES], 0);
        assert!(locked.load(SeqCst) < most);
        let mut buffer = HostBuffer::zeroed(BYTES).unwrap();
        zero_copy::all_gather(&comm, &mut buffer, 1);
        assert!(locked.load(SeqCst) >= most);
        drop(buffer);
        // The job's own limit is the deadline.
        while locked.load(SeqCst) >= most {
            std::thread::sleep(Duration::from_millis(5));
        }
    });
    StandIn::build().under(job).run().assert_success();
}

#[test]
#[ignore = "needs libfabric"]
fn an_abort_ends_every_access_to_the_buffers() {
    let job = counted(zero_copy::abort_in_mid_transfer);
    for outcome in [job.run(), run_strictly(&job)] {
        // A root that copied would not be at risk.
        assert_eq!(Counters::of(outcome.assert_success(), 0).get("copied"), 0);
    }
}

#[test]
#[ignore = "needs libfabric"]
fn the_data_of_a_call_that_differs_is_never_read() {
    counted(zero_copy::differ_in_type).run().assert_success();
}

/// Rank 0 has three adapters, of which the second reaches nothing, and rank 1 has two.
#[test]
#[ignore = "needs libfabric"]
fn payloads_are_striped_over_the_adapters_that_reach_the_peer() {
    let job = counted(|| {
        let (comm, mut fewest) = (zero_copy::world(), [0]);
        while fewest < [2] {
            zero_copy::all_gather(&comm, &mut vec![0; 1 << 20], 0);
            fewest = [StandIn::counter("bulk_readers").load(SeqCst)];
            comm.all_reduce_in_place(&mut fewest, ReduceOp::Min).unwrap();
        }
    });
    let standin = StandIn::build();
    let job = standin.under(job).env("FI_PROVIDER", "tcp,standin").env("FABRIC_STRICT", "1");
    let running = Rig::Shm.start_with(&job, |rank, mut command| {
        command.env("FABRIC_ADAPTERS", ["3", "2"][rank]).env("FABRIC_CUT_OFF", ["2", "0"][rank]);
        command
    });
    let outcome = running.wait();
    for (rank, expected) in [(0, &[true, false, true][..]), (1, &[true, true])] {
        let read = Counters::of(outcome.assert_success(), rank).read_by_adapter();
        assert_eq!(Vec::from_iter(read.iter().map(|&bytes| bytes > 0)), expected, "{outcome}");
    }
}
