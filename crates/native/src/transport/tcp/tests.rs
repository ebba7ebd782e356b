//! Sends striped and whole messages through the two ends of a channel, over Unix sockets.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use bytemuck::Zeroable;
use iccl_os::Socket;

use super::stripes::Stripes;
use super::*;

fn socket_pair() -> [Arc<DataSocket>; 2] {
    <[_; 2]>::from(UnixStream::pair().unwrap()).map(|end| {
        end.set_nonblocking(true).unwrap();
        Arc::new(DataSocket::new(0, Socket::from(OwnedFd::from(end))))
    })
}

#[test]
fn messages_keep_their_order_however_they_are_striped() {
    const INDICES: [usize; 3] = [0, 5, 2];
    let [near, far] = socket_pair();
    let (mut outgoing, mut incoming) = (Outgoing::new(near, true), Incoming::new(far));
    let mut late = Vec::from_iter(INDICES[1..].iter().map(|&index| {
        let [near, far] = socket_pair();
        outgoing.add(index, near);
        (index, far)
    }));
    let (mut random, mut pool) = (fastrand::Rng::with_seed(1), Pool::default());
    let mut bytes = vec![0; 2 * FRAGMENT_BYTES];
    random.fill(&mut bytes);

    // The sockets soon fill, so the later stripes go through the send queues.
    let (mut sent, mut lead) = (Vec::new(), 0);
    for seq in 0..100 {
        let is_small = random.bool();
        let len = random.usize(if is_small { 0..100 } else { MIN_PIECE_BYTES..FRAGMENT_BYTES });
        let payload = &bytes[random.usize(..FRAGMENT_BYTES)..][..len];
        let header = Header { seq, len: len as u32, ..Header::zeroed() };
        let message = Message { header: &header, payload, joined: &[], is_corked: seq % 7 == 6 };
        let kept = Arc::new(PendingSend::copied(&header, payload, &mut pool));
        if is_small {
            outgoing.post(&message, || Arc::clone(&kept));
        } else {
            let mut stripes = Stripes::new(len, lead);
            for _ in 0..len.div_ceil(stripes.piece_bytes as usize) {
                lead = INDICES[random.usize(..INDICES.len())];
                (stripes.pieces[lead], stripes.next_lead) = (stripes.pieces[lead] + 1, lead as u32);
            }
            outgoing.post_stripes(&message, stripes, &mut || Arc::clone(&kept));
        }
        sent.push((header, payload));
    }

    for (header, payload) in sent {
        let (mut into, is_fetched) = (vec![0; payload.len()], random.bool());
        let has_arrived = (0..1000).any(|polls| {
            outgoing.flush(drop);
            // A connection gets to the receiver only after a message has had to wait for it.
            if polls > 10
                && let Some((index, far)) = late.pop()
            {
                incoming.add(index, far);
            }
            incoming.peek().inspect(|found| assert_eq!(*found, header)).is_some()
                && (!is_fetched || incoming.fetch(&mut pool))
                && incoming.receive(&mut into, &mut pool)
        });
        assert!(has_arrived && into == payload, "{header:?}");
    }
    assert!(late.is_empty() && outgoing.queued_bytes() == 0 && incoming.peek().is_none());
}
