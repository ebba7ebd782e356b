//! Probes, and receives that know neither the sender, the tag nor the length of their message.

use comm::{Communicator, DataType, Device, DeviceBuffer, Envelope, Request, op};
use fastrand::Rng;
use iccl_core::OpKind;

use super::memory::Location;
use super::{Checked, Suite, counts, expect_eq, pick};

/// Each rank sends one message with each. Tag 0 would go through a vendor's library.
const TAGS: [u32; 5] = [u32::MAX, 3, 1 << 31, 1, 2];

/// What a buffer holds before it is received into.
const UNTOUCHED: u32 = u32::MAX;

/// Every rank sends messages of different tags and lengths to one rank. That takes them as they
/// come, in each of five ways, and must get each rank's in the order in which they were sent.
pub(super) fn unknown_messages(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let (comm, size) = (suite.comm, suite.comm.size());
    let (reader, counts) = (rng.usize(..size), counts::interesting(OpKind::Send, suite));
    let mut lens = [0, 1, 7, 1000, pick(&counts, rng).of(DataType::U32)];
    // An empty message waits for no stream, so it stays first.
    rng.shuffle(&mut lens[1..]);
    let text = |from: usize, nth: usize| -> Vec<u32> {
        (0..lens[nth]).map(|index| ((index * size + from) * TAGS.len() + nth) as u32).collect()
    };
    let device = match suite.location(rng.u64(..)) {
        Location::Device(device) => device,
        _ => Device::CPU,
    };

    // An earlier case's receive could take one of these messages.
    comm.barrier()?;
    // The reader's stream must not wait for its own receives.
    let source = if comm.rank() == reader { Device::CPU } else { device };
    let input = |nth| DeviceBuffer::from_slice(source, &text(comm.rank(), nth));
    let inputs = (0..TAGS.len()).map(input).collect::<Result<Vec<_>, _>>()?;
    let send = |(input, tag)| comm.start(op::send(input, reader, tag));
    let sends = inputs.into_iter().zip(TAGS).map(send).collect::<Result<Vec<_>, _>>()?;
    if comm.rank() == reader {
        let (capacity, first_way) = (lens.iter().sum::<usize>(), rng.usize(..5));
        let mut seen = vec![0; size];
        for number in 0..size * TAGS.len() {
            let (found, envelope) = receive(comm, (first_way + number) % 5, device, capacity)?;
            let Envelope { sender, tag, len, dtype, .. } = envelope;
            let nth = seen.get(sender).copied().filter(|&nth| nth < TAGS.len());
            let nth = nth.ok_or_else(|| format!("{envelope:?} is of no message that was sent"))?;
            expect_eq("the envelope", (tag, len, dtype), (TAGS[nth], lens[nth], DataType::U32))?;
            let mut expected = text(sender, nth);
            expected.resize(found.len().max(len), UNTOUCHED);
            expect_eq("the arrival of the elements, and of no more", found == expected, true)?;
            seen[sender] += 1;
        }
        expect_eq("a message that is left over", comm.try_probe(None, None)?, None)?;
    }
    // Freeing an input may wait for the whole device, so all are kept until the last has been sent.
    let _inputs = sends.into_iter().map(Request::wait).collect::<Result<Vec<_>, _>>()?;
    // No message of a later case may reach the reader before it has finished.
    Ok(comm.barrier()?)
}

/// Receives any message in the given `way`, and returns the whole buffer.
fn receive(
    comm: &Communicator,
    way: usize,
    device: Device,
    capacity: usize,
) -> Checked<(Vec<u32>, Envelope)> {
    let buffer = |len| DeviceBuffer::from_slice(device, &vec![UNTOUCHED; len]);
    let (output, envelope) = match way {
        0 => return Ok(comm.recv_vec(None, None)?),
        1 => {
            let envelope = comm.probe(None, None)?;
            expect_eq("a second probe", comm.try_probe(envelope.sender, None)?, Some(envelope))?;
            let output = op::recv(buffer(envelope.len)?, envelope.sender, envelope.tag);
            (comm.start(output)?.wait()?, envelope)
        }
        2 => {
            let mut output = buffer(capacity)?;
            let envelope = comm.recv_up_to(&mut output, None, None)?;
            (output, envelope)
        }
        3 => {
            let request = comm.start(op::recv_up_to(buffer(capacity)?, None, None))?;
            let (output, receipt) = request.wait_with_receipt()?;
            (output, receipt.envelopes()[0])
        }
        _ => {
            let (mut output, mut group) = (buffer(capacity)?, comm.group());
            group.add(op::recv_up_to(&mut output, None, None))?;
            let envelope = group.run()?.envelopes()[0];
            (output, envelope)
        }
    };
    Ok((output.to_vec()?, envelope))
}
