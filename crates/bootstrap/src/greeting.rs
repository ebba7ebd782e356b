//! The first bytes on every connection, by which both ends prove that they hold the key.

use std::io;
use std::time::Instant;

use bytemuck::{Pod, Zeroable};

use crate::socket::Socket;
use crate::{Key, PROTOCOL_VERSION, random};

const MAGIC: [u8; 8] = *b"infiniCL";

/// Who is at one end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Claim {
    pub version: u32,
    pub rank: u32,
    pub size: u32,
    /// What it means depends on who is listening.
    pub detail: u32,
}

impl Claim {
    /// The rank of a listener that is not one.
    pub(crate) const NO_RANK: u32 = u32::MAX;

    pub(crate) fn new(rank: usize, size: usize) -> Self {
        Self { version: PROTOCOL_VERSION, rank: rank as u32, size: size as u32, detail: 0 }
    }
}

/// A signed [`Claim`]. It holds no length, and its layout is the same in every protocol version,
/// so that ranks of different versions can say so.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Greeting {
    magic: [u8; 8],
    pub claim: Claim,
    /// Chosen by the caller and repeated in the answer, which is thus of no use to anybody else.
    nonce: [u8; 16],
    proof: [u8; 32],
}

#[derive(Clone, Copy)]
enum Direction {
    Call,
    Answer,
}

impl Greeting {
    fn sign(key: &Key, direction: Direction, claim: Claim, nonce: [u8; 16]) -> Self {
        let signed = [&[direction as u8], bytemuck::bytes_of(&claim), &nonce].concat();
        Self { magic: MAGIC, claim, nonce, proof: key.derive("greeting", &signed).0 }
    }

    fn is_signed(&self, key: &Key, direction: Direction, nonce: [u8; 16]) -> bool {
        let genuine = Self::sign(key, direction, self.claim, nonce);
        let pairs = bytemuck::bytes_of(self).iter().zip(bytemuck::bytes_of(&genuine));
        // No early exit: its timing would tell a stranger how much of a guess was right.
        pairs.fold(0, |difference, (a, b)| difference | (a ^ b)) == 0
    }

    /// Whether a caller's first `bytes` can still become a greeting.
    pub(crate) fn may_start_with(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(&byte, magic)| byte == magic)
    }

    /// The listener's answer, if this call is signed with `key`.
    pub(crate) fn answer(&self, key: &Key, listener: Claim) -> Option<Self> {
        self.is_signed(key, Direction::Call, self.nonce)
            .then(|| Self::sign(key, Direction::Answer, listener, self.nonce))
    }
}

/// Greets the listener at the other end of `socket`, and returns who that is.
pub(crate) fn greet(socket: &Socket, key: &Key, me: Claim, deadline: Instant) -> io::Result<Claim> {
    let refusal = |why| io::Error::new(io::ErrorKind::PermissionDenied, why);
    if socket.is_other_user() {
        return Err(refusal("the listener belongs to another user"));
    }
    let call = Greeting::sign(key, Direction::Call, me, random().map_err(io::Error::other)?);
    socket.write_all(bytemuck::bytes_of(&call), deadline)?;
    let mut answer = Greeting::zeroed();
    socket.read_exact(bytemuck::bytes_of_mut(&mut answer), deadline)?;
    if !answer.is_signed(key, Direction::Answer, call.nonce) {
        return Err(refusal("the listener does not belong to this job"));
    }
    Ok(answer.claim)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_answered_only_whole_and_with_its_key() {
        let (key, claim) = (Key::from_secret("a"), Claim::new(1, 2));
        let call = Greeting::sign(&key, Direction::Call, claim, [7; 16]);
        let answer = call.answer(&key, claim).unwrap();
        assert!(answer.is_signed(&key, Direction::Answer, [7; 16]));
        assert!(!answer.is_signed(&key, Direction::Answer, [8; 16]));
        assert!(!call.is_signed(&key, Direction::Answer, [7; 16]), "an echo is no answer");
        assert!(call.answer(&Key::from_secret("b"), claim).is_none());
        for bit in 0..8 * size_of::<Greeting>() {
            let mut damaged = call;
            bytemuck::bytes_of_mut(&mut damaged)[bit / 8] ^= 1 << (bit % 8);
            assert!(damaged.answer(&key, claim).is_none(), "bit {bit}");
        }
    }
}
