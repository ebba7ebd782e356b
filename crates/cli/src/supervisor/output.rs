//! Prints the ranks' output, on a thread a stream, so that a slow reader delays nothing else.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use iccl_core::Error;
use rustix::termios::tcgetwinsize;

use super::lines::{Author, Lines, Step};
use super::logs::Logs;
use crate::sys::Watch;
use crate::wire::{CHUNK, Stream};

/// News from a printing thread.
pub(super) enum Progress {
    Shown {
        rank: usize,
        stream: usize,
        bytes: usize,
    },
    /// A stream cannot be written. What follows for it is dropped.
    Broken(io::Error),
    /// A rank's log cannot be written. The logs get no more of this stream.
    LogBroken(Error),
}

pub(super) struct Output {
    /// Standard output and standard error. If they are the same file they are one stream, which
    /// keeps each rank's lines in order.
    pub(super) streams: Vec<Stream>,
    printers: Vec<Sender<(Author, Vec<u8>)>>,
    progress: Receiver<Progress>,
    /// Has a byte for each piece of `progress`, and closes when the threads have finished.
    pub(super) bell: PipeReader,
}

impl Output {
    pub(super) fn start(ranks: usize, label: bool, log_dir: Option<&Path>) -> io::Result<Self> {
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let identity = |file: &File| file.metadata().map(|data| (data.dev(), data.ino()));
        let same = identity(&stdout)? == identity(&stderr)?;
        let files = if same { vec![stdout] } else { vec![stdout, stderr] };

        let (bell, ring) = io::pipe()?;
        let (news, progress) = mpsc::channel();
        let mut output = Self { streams: Vec::new(), printers: Vec::new(), progress, bell };
        for (stream, file) in files.into_iter().enumerate() {
            output.streams.push(match tcgetwinsize(&file) {
                Ok(size) => Stream::Terminal { rows: size.ws_row, columns: size.ws_col },
                Err(_) => Stream::Pipe,
            });
            let (sender, receiver) = mpsc::channel();
            output.printers.push(sender);
            let logs = log_dir.map(Logs::new);
            let printer = Printer { stream, logs, news: news.clone(), ring: ring.try_clone()? };
            thread::Builder::new()
                .spawn(move || printer.run(file, Lines::new(ranks, label), &receiver))?;
        }
        Ok(output)
    }

    pub(super) fn print(&self, rank: usize, stream: usize, bytes: Vec<u8>) {
        if let Some(printer) = self.printers.get(stream) {
            let _ = printer.send((Some(rank), bytes));
        }
    }

    /// Prints a line of our own on standard error.
    pub(super) fn say(&self, message: &str) {
        let line = format!("icclrun: {message}\n").into_bytes();
        match self.printers.last() {
            Some(printer) => drop(printer.send((None, line))),
            // The last of the output can fail after `close`.
            None => drop(io::stderr().write_all(&line)),
        }
    }

    /// Lets the threads finish once they have printed everything.
    pub(super) fn close(&mut self) {
        self.printers.clear();
    }

    /// Waits for news. There is none once the threads have finished.
    pub(super) fn progress(&mut self) -> Option<Progress> {
        self.bell.read_exact(&mut [0]).ok()?;
        self.progress.recv().ok()
    }
}

struct Printer {
    stream: usize,
    logs: Option<Logs>,
    news: Sender<Progress>,
    ring: PipeWriter,
}

impl Printer {
    fn run(mut self, file: File, mut lines: Lines, input: &Receiver<(Author, Vec<u8>)>) {
        let terminal = file.is_terminal();
        let mut file = Some(file);
        let mut unreported = HashMap::<usize, usize>::new();
        let mut wait = Duration::ZERO;
        loop {
            let received = input.recv_timeout(wait);
            let closed = received == Err(RecvTimeoutError::Disconnected);
            for (author, bytes) in received.into_iter().chain(input.try_iter()) {
                self.log(author, &bytes);
                lines.push(author, &bytes, Instant::now());
            }
            let now = Instant::now();
            if closed {
                lines.finish(now);
            }
            wait = match lines.next(now) {
                Step::Wait(_) if closed => return,
                Step::Wait(until) => until.map_or(Duration::MAX, |until| until - now),
                Step::Print { bytes, author, consumed } => {
                    if let Some(Err(error)) = file.as_ref().map(|file| write_all(file, &bytes)) {
                        file = None;
                        // A terminal that hangs up sends SIGHUP, and the ranks decide what follows.
                        if !terminal {
                            self.tell(Progress::Broken(error));
                        }
                    }
                    if let Some(rank) = author {
                        let total = unreported.entry(rank).or_default();
                        *total += consumed;
                        if *total >= CHUNK {
                            let bytes = std::mem::take(total);
                            self.tell(Progress::Shown { rank, stream: self.stream, bytes });
                        }
                    }
                    Duration::ZERO
                }
            };
        }
    }

    fn log(&mut self, author: Author, bytes: &[u8]) {
        if let (Some(logs), Some(rank)) = (&mut self.logs, author)
            && let Err(error) = logs.append(rank, bytes)
        {
            self.logs = None;
            self.tell(Progress::LogBroken(error));
        }
    }

    fn tell(&mut self, progress: Progress) {
        let _ = self.news.send(progress);
        let _ = self.ring.write_all(&[0]);
    }
}

/// Also copes with a file that our parent has made non-blocking.
fn write_all(mut file: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match file.write(bytes) {
            Ok(length) => bytes = &bytes[length..],
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                let mut watch = Watch::new();
                watch.writable(file, ());
                watch.wait(None)?;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
