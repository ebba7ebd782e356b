//! A `Dial` and a `Lobby` on loopback, driven from one thread.
#![allow(clippy::unwrap_used, clippy::panic)]

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use iccl_bootstrap::{Addresses, Claim, Dial, Key, Lobby, Reach, Socket, listen, wait};
use rustix::net::sockopt;

const CALLEE: u32 = 1;

struct Callee {
    lobby: Lobby,
    key: Key,
    address: SocketAddr,
    admitted: Vec<(Socket, Claim)>,
}

impl Callee {
    fn new() -> Self {
        let (key, (listeners, addresses)) =
            (Key::random().unwrap(), listen(Reach::Host, None).unwrap());
        let lobby = Lobby::new(listeners, key, Claim::new(CALLEE as usize, 2));
        Self { lobby, key, address: addresses.iter().next().unwrap(), admitted: Vec::new() }
    }

    fn dial(&self, ips: &[IpAddr]) -> Dial {
        let addresses = Addresses::new(self.address.port(), ips.iter().copied());
        Dial::new(&addresses, self.key, Claim { detail: 7, ..Claim::new(0, 2) }, CALLEE)
    }

    fn admit(&mut self) {
        self.admitted.extend(std::iter::from_fn(|| self.lobby.admit().unwrap()));
    }

    /// Wakes only when the two say so, and so checks that they do.
    fn serve(&mut self, mut dial: Dial) -> io::Result<Socket> {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            self.admit();
            if let Some(socket) = dial.advance()? {
                while self.admitted.is_empty() {
                    assert!(wait(&mut Vec::from_iter(self.lobby.poll_fds()), Some(deadline))?);
                    self.admit();
                }
                return Ok(socket);
            }
            let mut fds = Vec::from_iter(self.lobby.poll_fds().chain(dial.poll_fds()));
            wait(&mut fds, dial.wake_at().or(Some(deadline)))?;
            assert!(Instant::now() < deadline, "{}", dial.troubles());
        }
    }
}

fn loopback(last: u8) -> IpAddr {
    [127, 0, 0, last].into()
}

#[test]
fn both_ends_get_a_tuned_connection_with_no_greeting_left_in_it() {
    let mut callee = Callee::new();
    let caller = callee.serve(callee.dial(&[loopback(1)])).unwrap();
    let (socket, claim) = callee.admitted.pop().unwrap();
    assert_eq!((claim.rank, claim.detail), (0, 7));
    for end in [&caller, &socket] {
        assert!(sockopt::tcp_nodelay(end).unwrap() && sockopt::socket_keepalive(end).unwrap());
        assert_eq!(end.try_read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn silent_and_refusing_candidates_are_passed_over() {
    let mut callee = Callee::new();
    let _silent = TcpListener::bind((loopback(2), callee.address.port())).unwrap();
    callee.serve(callee.dial(&[2, 3, 1].map(loopback))).unwrap();
}

#[test]
fn a_lobby_reached_by_two_candidates_admits_one() {
    let mut callee = Callee::new();
    let mut dial = callee.dial(&[loopback(1); 2]);
    while dial.poll_fds().count() < 2 {
        assert!(dial.advance().unwrap().is_none());
    }
    let _caller = callee.serve(dial).unwrap();
    while callee.lobby.poll_fds().count() > 1 {
        callee.admit();
    }
    assert_eq!(callee.admitted.len(), 1);
}

#[test]
fn nobody_another_rank_and_another_job_are_all_refusals() {
    let mut callee = Callee::new();
    let (here, me) = (Addresses::new(callee.address.port(), [loopback(1)]), Claim::new(0, 2));
    for (dial, why) in [
        (callee.dial(&[loopback(2)]), "refused"),
        (callee.dial(&[]), "no address"),
        (Dial::new(&here, callee.key, me, 5), "is rank 1"),
        (Dial::new(&here, Key::random().unwrap(), me, CALLEE), "another job"),
    ] {
        let error = callee.serve(dial).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        assert!(error.to_string().contains(why), "{error}");
    }
    callee.admit();
    assert!(callee.admitted.is_empty());
}

#[test]
fn a_dropped_call_is_made_again() {
    let mut callee = Callee::new();
    let dropper = TcpListener::bind((loopback(2), callee.address.port())).unwrap();
    dropper.set_nonblocking(true).unwrap();
    let (mut dial, mut calls) = (callee.dial(&[loopback(2)]), 0);
    while calls < 3 {
        assert!(dial.advance().unwrap().is_none());
        calls += usize::from(dropper.accept().is_ok());
    }
    drop(dropper);
    assert_eq!(callee.serve(dial).unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn strangers_are_dropped_and_delay_nobody() {
    let mut callee = Callee::new();
    let mut http = TcpStream::connect(callee.address).unwrap();
    http.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let mut silent = Vec::new();
    for _ in 0..300 {
        silent.push(TcpStream::connect(callee.address).unwrap());
        callee.admit();
    }
    callee.serve(callee.dial(&[loopback(1)])).unwrap();
    assert!(callee.lobby.poll_fds().count() < 200);
    assert_eq!(http.read(&mut [0]).unwrap_or(0), 0);
}
