//! Requests that are awaited, waited for with a timeout or together, and cancelled.

use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use comm::ReduceOp::Sum;
use comm::{Communicator, ErrorKind, Request, Waitable, op, wait_all, wait_any};

use crate::harness::{LARGE, PATIENCE, TAG, assert_in_step, on_each, ranks, wait_until};

/// A timeout that tests let expire, or show not to.
const SHORT: Duration = Duration::from_millis(200);

/// Calls a closure as a waker.
struct OnWake<F>(F);

impl<F: Fn()> Wake for OnWake<F> {
    fn wake(self: Arc<Self>) {
        (self.0)();
    }
}

fn waker(on_wake: impl Fn() + Send + Sync + 'static) -> Waker {
    Arc::new(OnWake(on_wake)).into()
}

/// Polls futures by hand, and counts on no wake-up but theirs.
struct Task(Waker, mpsc::Receiver<()>);

impl Task {
    fn new() -> Self {
        let (sender, wake_ups) = mpsc::channel();
        Self(waker(move || _ = sender.send(())), wake_ups)
    }

    fn poll<F: Future + Unpin>(&self, future: &mut F) -> Poll<F::Output> {
        Pin::new(future).poll(&mut Context::from_waker(&self.0))
    }

    /// Runs a future that has been polled to its end.
    fn finish<F: Future + Unpin>(&self, mut future: F) -> F::Output {
        loop {
            self.1.recv_timeout(PATIENCE).unwrap();
            if let Poll::Ready(output) = self.poll(&mut future) {
                return output;
            }
        }
    }
}

fn receive(comm: &Communicator, tag: u32) -> Request<[u8; 1]> {
    comm.start(op::recv([0], 1, tag)).unwrap()
}

#[test]
fn a_future_wakes_only_its_latest_task_and_only_when_it_has_ended() {
    let ([receiver, sender], first, second) = (ranks(), Task::new(), Task::new());
    receiver.set_timeout(Duration::MAX).unwrap();
    let mut request = receive(&receiver, TAG);
    assert!(first.poll(&mut request).is_pending() && second.poll(&mut request).is_pending());
    assert!(second.1.recv_timeout(SHORT).is_err());
    sender.send(&[7_u8], 0, TAG).unwrap();
    assert_eq!(second.finish(request).unwrap(), [7]);
    assert!(first.1.try_recv().is_err());
}

#[test]
fn a_future_is_woken_while_another_thread_drives_the_engine() {
    let ([receiver, sender], task) = (ranks(), Task::new());
    let mut request = receive(&receiver, 1);
    assert!(task.poll(&mut request).is_pending());
    thread::scope(|scope| {
        scope.spawn(|| receiver.recv(&mut [0_u8], 1, 2).unwrap());
        thread::sleep(Duration::from_millis(10));
        sender.send(&[7_u8], 0, 1).unwrap();
        assert_eq!(task.finish(request).unwrap(), [7]);
        sender.send(&[0_u8], 0, 2).unwrap();
    });
}

#[test]
fn an_abort_on_any_rank_ends_every_kind_of_wait() {
    for culprit in [0, 1] {
        let (ranks, tasks) = (ranks::<2>(), [Task::new(), Task::new()]);
        let blocked = [receive(&ranks[0], 1), receive(&ranks[0], 2)];
        let mut message = receive(&ranks[0], 3);
        let mut sum = ranks[0].start(op::all_reduce_in_place([1_u8], Sum)).unwrap();
        assert!(tasks[0].poll(&mut message).is_pending() && tasks[1].poll(&mut sum).is_pending());
        thread::scope(|scope| {
            scope.spawn(|| assert!(wait_any(&blocked, Some(PATIENCE)).is_some()));
            scope.spawn(|| assert!(wait_all(&blocked, Some(PATIENCE))));
            thread::sleep(Duration::from_millis(10));
            ranks[culprit].abort();
        });
        for (task, request) in tasks.iter().zip([message, sum]) {
            let error = task.finish(request).unwrap_err().error;
            assert_eq!((error.kind(), error.culprit()), (ErrorKind::Aborted, Some(culprit)));
        }
    }
}

#[test]
fn a_waker_may_make_calls_and_drop_the_communicator() {
    let [receiver, sender] = ranks();
    let (mut request, slot) = (receive(&receiver, TAG), Arc::new(Mutex::new(None)));
    let (shared, (results, result)) = (Arc::clone(&slot), mpsc::channel());
    let waker = waker(move || {
        let Some((request, comm)): Option<(Request<_>, Communicator)> =
            shared.lock().unwrap().take()
        else {
            return;
        };
        comm.send(&request.wait().unwrap(), 1, TAG).unwrap();
        drop(comm);
        results.send(()).unwrap();
    });
    assert!(Pin::new(&mut request).poll(&mut Context::from_waker(&waker)).is_pending());
    *slot.lock().unwrap() = Some((request, receiver));
    sender.send(&[7_u8], 0, TAG).unwrap();
    result.recv_timeout(PATIENCE).unwrap();

    let mut echo = [0_u8];
    sender.recv(&mut echo, 0, TAG).unwrap();
    let error = sender.recv(&mut [0_u8], 0, TAG).unwrap_err();
    assert_eq!((echo, error.kind()), ([7], ErrorKind::PeerLost), "{error}");
}

#[test]
fn waiting_without_a_deadline_times_out_and_names_the_peer() {
    for is_future in [true, false] {
        let ([receiver, _sender], task) = (ranks(), Task::new());
        let mut request = receiver.start(op::recv([0_u8], 1, TAG).timeout(SHORT)).unwrap();
        let outcome = if is_future && task.poll(&mut request).is_pending() {
            task.finish(request)
        } else {
            assert_eq!(wait_any(&[&request], None), Some(0));
            request.wait()
        };
        let error = outcome.unwrap_err().error;
        assert_eq!((error.kind(), error.culprit()), (ErrorKind::Timeout, Some(1)), "{error}");
    }
}

#[test]
fn a_future_times_out_even_if_every_poll_is_late() {
    let ([receiver, _sender], task) = (ranks(), Task::new());
    let mut request = receiver.start(op::recv([0_u8], 1, TAG).timeout(SHORT)).unwrap();
    let start = Instant::now();
    let error = loop {
        if let Poll::Ready(outcome) = task.poll(&mut request) {
            break outcome.unwrap_err().error;
        }
        assert!(start.elapsed() < PATIENCE);
        thread::sleep(SHORT);
    };
    assert_eq!((error.kind(), error.culprit()), (ErrorKind::Timeout, Some(1)), "{error}");
}

#[test]
fn timed_waits_and_abandoned_futures_do_not_time_out() {
    let ([receiver, sender], task) = (ranks(), Task::new());
    let start = |tag| receiver.start(op::recv([0_u8], 1, tag).timeout(SHORT)).unwrap();
    let [timed, looked_at, mut abandoned] = [0, 1, 2].map(start);
    assert!(task.poll(&mut pin!(looked_at.done())).is_pending());
    assert!(task.poll(&mut abandoned).is_pending());
    assert!(!timed.wait_timeout(2 * SHORT));
    assert!((0..8).all(|_| !timed.wait_timeout(SHORT / 4)));
    (0..3).for_each(|tag| sender.send(&[tag as u8], 0, tag).unwrap());
    let requests = [timed, looked_at, abandoned];
    assert!(wait_all(&requests, Some(PATIENCE)));
    assert_eq!(requests.map(|request| request.wait().unwrap()), [[0], [1], [2]]);
}

#[test]
fn a_timed_wait_notices_that_its_peer_has_left() {
    let [receiver, sender] = ranks();
    let request = receive(&receiver, TAG);
    drop(sender);
    assert!(request.wait_timeout(PATIENCE));
    assert_eq!(request.wait().unwrap_err().error.kind(), ErrorKind::PeerLost);
}

#[test]
fn any_request_of_several_communicators_ends_the_wait() {
    let ([first, _idle], [second, sender]) = (ranks(), ranks());
    let (message, large) = (receive(&first, TAG), op::recv(vec![0_u32; LARGE], 1, TAG));
    let large = second.start(large).unwrap();
    let requests = [&message as &dyn Waitable, &large];
    assert_eq!(wait_any(&requests, Some(Duration::ZERO)), None);
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(10));
            sender.send(&vec![7_u32; LARGE], 0, TAG).unwrap();
        });
        assert_eq!(wait_any(&requests, None), Some(1));
    });
    assert!(!wait_all(&requests, Some(Duration::from_millis(5))));
    assert!(wait_all(&requests[..0], None) && wait_any(&requests[..0], None).is_none());
    assert!(large.wait().unwrap() == vec![7; LARGE]);
}

#[test]
fn cancelled_receives_leave_the_others_in_order() {
    let [receiver, sender] = ranks();
    let mut kept = Vec::new();
    for (index, request) in
        Vec::from_iter((0..30).map(|_| receive(&receiver, TAG))).into_iter().enumerate()
    {
        if index % 3 == 0 {
            kept.push(request);
        } else {
            assert_eq!(request.cancel().unwrap(), [0]);
        }
    }
    (0..10_u8).for_each(|nth| sender.send(&[nth], 0, TAG).unwrap());
    assert!(kept.into_iter().map(|request| request.wait().unwrap()[0]).eq(0..10));
    on_each(&[receiver, sender], assert_in_step);
}

#[test]
fn only_a_request_of_unmatched_receives_is_cancelled() {
    let ranks = ranks::<2>();
    let group = |tags: [u32; 2]| {
        let mut group = ranks[0].group();
        group.add(op::recv([0_u8], 1, tags[0])).unwrap();
        group.add(op::recv_any([0_u8], tags[1])).unwrap();
        group.start().unwrap()
    };
    group([1, 2]).cancel().unwrap();

    let (half_matched, behind) = (group([1, 2]), receive(&ranks[0], 3));
    [1, 3].into_iter().for_each(|tag| ranks[1].send(&[0_u8], 0, tag).unwrap());
    wait_until(|| behind.is_done());
    let half_matched = half_matched.cancel().unwrap_err();
    let send = ranks[0].start(op::send(vec![7_u32; LARGE], 1, 4)).unwrap().cancel().unwrap_err();
    let barrier = ranks[0].start(op::barrier()).unwrap().cancel().unwrap_err();

    ranks[1].send(&[0_u8], 0, 2).unwrap();
    ranks[1].recv(&mut vec![0_u32; LARGE], 0, 4).unwrap();
    ranks[1].barrier().unwrap();
    behind.cancel().unwrap_err().wait().unwrap();
    assert!(half_matched.wait().is_ok() && send.wait().is_ok() && barrier.wait().is_ok());
    on_each(&ranks, assert_in_step);
}

#[test]
fn a_receive_that_is_dropped_while_it_is_awaited_takes_no_message() {
    let [receiver, sender] = ranks();
    assert!(Task::new().poll(&mut receive(&receiver, TAG)).is_pending());
    sender.send(&[7_u8], 0, TAG).unwrap();
    assert_eq!(receive(&receiver, TAG).wait().unwrap(), [7]);
}
