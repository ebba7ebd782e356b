//! The `TCPStore` of `torchrun`'s agent. Integers are little-endian, and a string follows its length.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use crate::socket::retry;
use crate::{Invitation, Socket};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const WAIT: u8 = 6;
const MAGIC: u32 = 0x3C85_F7CE;

const CONNECT_LIMIT: Duration = Duration::from_secs(3);

pub(super) fn share(
    address: (&str, u16),
    prefix: &str,
    rank: usize,
    value: Option<Vec<u8>>,
    deadline: Instant,
) -> io::Result<Vec<u8>> {
    let socket = connect(address, deadline)?;
    let send =
        |query, parts: &[&[u8]]| socket.write_all(&[&[query], &*parts.concat()].concat(), deadline);
    let number = || {
        let mut bytes = [0; 8];
        socket.read_exact(&mut bytes, deadline).map(|()| u64::from_le_bytes(bytes))
    };
    let string = |bytes: &[u8]| [&(bytes.len() as u64).to_le_bytes(), bytes].concat();
    let one = 1_u64.to_le_bytes();

    send(VALIDATE, &[&MAGIC.to_le_bytes()])?;
    // The store counts the meetings, since it outlives programs that a script runs in turn.
    send(ADD, &[&string(format!("{prefix}/meetings/{rank}").as_bytes()), &one])?;
    let key = string(format!("{prefix}/{}", number()?).as_bytes());
    if let Some(value) = value {
        send(SET, &[&key, &string(&value)])?;
    }
    send(WAIT, &[&one, &key])?;
    socket.read_exact(&mut [0], deadline)?;
    send(GET, &[&key])?;
    if number()? != Invitation::BYTES as u64 {
        return Err(io::Error::other("it has an unknown protocol; set INFINICCL_RENDEZVOUS"));
    }
    let mut value = vec![0; Invitation::BYTES];
    socket.read_exact(&mut value, deadline).map(|()| value)
}

fn connect(address: (&str, u16), deadline: Instant) -> io::Result<Socket> {
    let attempt = || {
        let mut candidates = address.to_socket_addrs().into_iter().flatten();
        Ok::<_, io::Error>(
            candidates.find_map(|at| TcpStream::connect_timeout(&at, CONNECT_LIMIT).ok()),
        )
    };
    let unreachable = || io::Error::other(format!("{}:{} does not answer", address.0, address.1));
    Ok(OwnedFd::from(retry(deadline, attempt)?.ok_or_else(unreachable)?).into())
}
