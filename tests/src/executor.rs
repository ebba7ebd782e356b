//! The least executor that can run a future, which shows that requests need no runtime.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

/// Only a lost wake-up should reach this, however loaded the machine is.
const PATIENCE: Duration = Duration::from_secs(120);

struct Sender(mpsc::Sender<()>);

impl Wake for Sender {
    fn wake(self: Arc<Self>) {
        _ = self.0.send(());
    }
}

/// Runs `future` on this thread, and polls it again only after it has been woken.
pub fn block_on<F: Future>(future: F) -> F::Output {
    let ((sender, wake_ups), mut future) = (mpsc::channel(), pin!(future));
    let waker = Waker::from(Arc::new(Sender(sender)));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => wake_ups.recv_timeout(PATIENCE).expect("the future is woken"),
        }
    }
}
