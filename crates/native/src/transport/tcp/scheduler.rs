//! Learns how fast each connection to a peer is, and divides messages so that their stripes arrive
//! together. It does no I/O.
//!
//! What an interface claims says nothing of the path behind it, and a token bucket deceives a short
//! probe. So a rate comes from the data itself: it is the bytes that have been delivered, divided by
//! the time that they took. While a connection's data is queued, that is all the time that passes.
//! Otherwise it follows from the kernel's timing of the latest packets.

use std::time::{Duration, Instant};

use iccl_os::TcpFlow;

use super::stripes::Stripes;
use crate::control::MAX_CONNECTIONS;

/// In bytes per second. Connections start alike, unless their first packets were slower.
const FIRST_RATE: f64 = 125e6;
const MIN_RATE: f64 = 10e3;

/// The first rate counts for as much as this many seconds of data.
const FIRST_WEIGHT: f64 = 1e-3;

/// A rate is an average over this many seconds of data. That evens out the bursts in which
/// acknowledgements arrive, and those of a token bucket.
const AVERAGING_TIME: f64 = 0.2;

/// The rate at which the peer sends is an average over this many seconds.
const REVERSE_AVERAGING_TIME: f64 = 0.1;

/// The seconds of data, beyond two round trips, that keep a connection busy until the next poll.
const LEAD_TIME: f64 = 4e-3;

/// The seconds that the system calls for one more stripe take at both ends.
const STRIPE_COST: f64 = 10e-6;

/// The slower a connection is than the fastest, the less it can add and the more it can hold up. So
/// beyond this ratio it must be expected to finish earlier, by up to this factor.
const SIMILAR_RATIO: f64 = 1.5;
const MAX_MARGIN: f64 = 4.0;

/// A connection that has been idle for as long as this many pieces would take gets one, in case it
/// has become faster.
const PIECES_BETWEEN_PROBES: f64 = 200.0;

/// Until a connection has delivered this much, it gets a piece whenever it is idle, since its first
/// packets may have been unlucky.
const TRIAL_BYTES: u64 = 256 << 10;

/// From this round-trip time, a path counts as long.
const LONG_ROUND_TRIP: Duration = Duration::from_millis(1);

struct Estimate {
    index: usize,
    /// The index of the first connection over the same link.
    link: usize,
    /// In bytes per second.
    rate: f64,
    /// The seconds of data that `rate` is the average of.
    weight: f64,
    /// The rate at which the peer sends over the same link.
    reverse_rate: f64,
    /// The bytes that were unacknowledged at the last sample, and those assigned since.
    backlog: f64,
    flow: TcpFlow,
    last_used: Instant,
}

impl Estimate {
    /// Takes a sample, `elapsed` seconds after the last one.
    fn update(&mut self, flow: &TcpFlow, elapsed: f64) {
        let delivered = flow.delivered.saturating_sub(self.flow.delivered) as f64;
        // A receiver that does not read says nothing about the path.
        let waits_for_receiver = flow.in_flight + flow.segment > flow.receiver_window
            || flow.receiver_limited > self.flow.receiver_limited;
        // On a short path, data that stays in flight is in a queue, perhaps behind other connections'.
        let is_queued = flow.min_rtt < LONG_ROUND_TRIP && flow.in_flight > 2 * flow.segment;
        let is_busy = flow.unsent > 0 || is_queued;
        let time = if is_busy && delivered < self.backlog && !waits_for_receiver {
            elapsed
        } else {
            elapsed.min(delivered / flow.delivery_rate.max(1) as f64)
        };
        let weight = self.weight + time;
        // Acknowledgements queue behind the peer's data, which makes small stripes look slow. Two
        // ranks would then each avoid the link that the other uses, though it is as fast both ways.
        let received = flow.received.saturating_sub(self.flow.received) as f64;
        self.reverse_rate = (self.reverse_rate * REVERSE_AVERAGING_TIME + received)
            / (REVERSE_AVERAGING_TIME + elapsed);
        let rate = (self.rate * self.weight + delivered) / weight;
        self.rate = rate.max(self.reverse_rate).max(MIN_RATE);
        self.weight = weight.min(AVERAGING_TIME);
        (self.backlog, self.flow) = ((flow.unsent + flow.in_flight) as f64, *flow);
    }

    /// The acknowledgement of the last two segments may only be delayed, so those do not count.
    fn has_backlog(&self) -> bool {
        self.backlog > 2.0 * self.flow.segment as f64
    }

    fn is_due_for_probe(&self, piece: f64, now: Instant) -> bool {
        let idle_time = (now - self.last_used).as_secs_f64();
        (self.flow.delivered < TRIAL_BYTES && !self.has_backlog())
            || idle_time * self.rate > PIECES_BETWEEN_PROBES * piece
    }

    /// The factor by which it must be expected to finish earlier than the fastest connection.
    fn margin(&self, best_rate: f64) -> f64 {
        // It may be only congestion control that limits it, which needs a backlog to find more.
        let is_paced = (0.7..1.5).contains(&(self.flow.pacing_rate as f64 / self.rate));
        if is_paced { 1.0 } else { (best_rate / self.rate / SIMILAR_RATIO).clamp(1.0, MAX_MARGIN) }
    }

    /// In how many seconds `bytes` more would be acknowledged.
    fn finish_time(&self, bytes: f64) -> f64 {
        (self.backlog / self.rate).max(self.flow.min_rtt.as_secs_f64()) + bytes / self.rate
    }
}

pub(super) struct Scheduler {
    estimates: Vec<Estimate>,
    sampled: Instant,
}

impl Scheduler {
    pub(super) fn new(now: Instant) -> Self {
        Self { estimates: Vec::new(), sampled: now }
    }

    pub(super) fn add(&mut self, index: usize, link: usize, flow: TcpFlow, now: Instant) {
        let measured = Some(flow.delivery_rate as f64).filter(|&rate| rate > 0.0);
        let rate = measured.map_or(FIRST_RATE, |rate| rate.clamp(MIN_RATE, FIRST_RATE));
        self.estimates.push(Estimate {
            index,
            link,
            rate,
            weight: FIRST_WEIGHT,
            reverse_rate: 0.0,
            backlog: 0.0,
            // The first sample also has what the peer has ever sent on its own connections.
            flow: TcpFlow { received: u64::MAX, ..flow },
            last_used: now,
        });
    }

    pub(super) fn sample_age(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.sampled)
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.estimates.iter().any(Estimate::has_backlog)
    }

    /// Whether the backlog is at least `bytes`, and will last for a while at the present rates.
    pub(super) fn is_far_ahead(&self, bytes: usize) -> bool {
        let backlog: f64 = self.estimates.iter().map(|it| it.backlog).sum();
        let enough: f64 = self
            .estimates
            .iter()
            .map(|it| it.rate * (LEAD_TIME + 2.0 * it.flow.min_rtt.as_secs_f64()))
            .sum();
        backlog >= enough.max(bytes as f64)
    }

    /// Takes the flow of each connection, in the order in which they were added.
    pub(super) fn update(&mut self, flows: &[TcpFlow], now: Instant) {
        let elapsed = self.sample_age(now).as_secs_f64();
        self.sampled = now;
        self.estimates.iter_mut().zip(flows).for_each(|(it, flow)| it.update(flow, elapsed));
        // On a long path a new connection is slow only until it has been given enough to leave slow
        // start, so those of one link count as equal.
        let mut sums = [(0.0, 0.0); MAX_CONNECTIONS];
        let is_long = |it: &&mut Estimate| it.flow.min_rtt >= LONG_ROUND_TRIP;
        for it in self.estimates.iter_mut().filter(is_long) {
            sums[it.link] = (sums[it.link].0 + it.rate, sums[it.link].1 + 1.0);
        }
        for it in self.estimates.iter_mut().filter(is_long) {
            it.rate = sums[it.link].0 / sums[it.link].1;
        }
    }

    /// Gives each piece of a payload of `len` bytes to the connection that would deliver it first.
    pub(super) fn divide(&mut self, len: usize, lead: usize, now: Instant) -> Stripes {
        let mut stripes = Stripes::new(len, lead);
        let piece = stripes.piece_bytes as f64;
        let best_rate = self.estimates.iter().map(|it| it.rate).fold(0.0, f64::max);
        // When each connection would deliver its next piece, and how long each further one takes.
        let mut times = [(f64::INFINITY, 0.0); MAX_CONNECTIONS];
        for it in &self.estimates {
            let margin = it.margin(best_rate);
            let cost = if it.index == lead { 0.0 } else { STRIPE_COST };
            times[it.index] = (margin * it.finish_time(piece) + cost, margin * piece / it.rate);
        }
        // One connection at most is probed with a message, and only with a long one.
        let mut left = len.div_ceil(stripes.piece_bytes as usize);
        let due = self.estimates.iter().filter(|it| left > 1 && it.is_due_for_probe(piece, now));
        if let Some(it) = due.min_by_key(|it| it.last_used) {
            (stripes.pieces[it.index], left) = (1, left - 1);
            times[it.index].0 += times[it.index].1;
        }
        for _ in 0..left {
            let first = times.iter_mut().enumerate().min_by(|(_, a), (_, b)| a.0.total_cmp(&b.0));
            if let Some((index, (time, step))) = first {
                stripes.pieces[index] += 1;
                *time += *step;
            }
        }
        // Headers and small messages move to a connection that is clearly faster than the lead.
        let lead = self.estimates.iter().find(|it| it.index == lead);
        let mut rate_to_beat = lead.map_or(0.0, |it| 2.0 * it.rate);
        for it in self.estimates.iter_mut().filter(|it| stripes.pieces[it.index] > 0) {
            it.backlog += f64::from(stripes.pieces[it.index]) * piece;
            it.last_used = now;
            if it.rate > rate_to_beat {
                (rate_to_beat, stripes.next_lead) = (it.rate, it.index as u32);
            }
        }
        stripes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGE: usize = 256 << 10;

    /// Simulates links that have `rates`, and a sender that keeps `window` messages in flight. Returns
    /// the rate of `count` messages, and the last lead.
    fn simulate(rates: &[f64], window: usize, count: usize) -> (f64, usize) {
        let (start, rtt) = (Instant::now(), Duration::from_micros(50));
        let idle = TcpFlow {
            segment: 1448,
            receiver_window: u64::MAX,
            min_rtt: rtt,
            ..TcpFlow::default()
        };
        let mut scheduler = Scheduler::new(start);
        for (index, &rate) in rates.iter().enumerate() {
            scheduler.add(index, index, TcpFlow { delivery_rate: rate as u64, ..idle }, start);
        }
        let (mut sent, mut free_at) = (vec![0; rates.len()], vec![0.0_f64; rates.len()]);
        let (mut arrivals, mut lead) = (vec![0.0_f64; window], 0);
        for number in 0..count {
            let time = arrivals[number];
            let now = start + Duration::from_secs_f64(time);
            let flows = Vec::from_iter((0..rates.len()).map(|at| {
                let unsent = ((free_at[at] - time).max(0.0) * rates[at]) as u64;
                let delivered = u64::saturating_sub(sent[at], unsent);
                TcpFlow { unsent, delivered, delivery_rate: rates[at] as u64, ..idle }
            }));
            scheduler.update(&flows, now);
            let stripes = scheduler.divide(MESSAGE, lead, now);
            let (mut arrival, mut total) = (arrivals[arrivals.len() - 1], 0);
            for (at, range) in stripes.ranges(MESSAGE, lead) {
                free_at[at] = free_at[at].max(time) + range.len() as f64 / rates[at];
                (sent[at], total) = (sent[at] + range.len() as u64, total + range.len());
                arrival = arrival.max(free_at[at] + rtt.as_secs_f64());
            }
            assert_eq!(total, MESSAGE);
            arrivals.push(arrival);
            lead = stripes.next_lead as usize;
        }
        ((count * MESSAGE) as f64 / arrivals[arrivals.len() - 1], lead)
    }

    #[test]
    fn simulated_links_add_up() {
        for rates in [&[125e6; 2][..], &[125e6; 4], &[125e6, 250e6], &[3e9, 3e9], &[12e6, 12e6]] {
            let share = simulate(rates, 4, 1000).0 / rates.iter().sum::<f64>();
            assert!(share > 0.95, "{rates:?}: {share}");
        }
    }

    #[test]
    fn a_simulated_slow_link_loses_the_lead_and_holds_nothing_back() {
        for rates in [[12.5e6, 125e6], [125e6, 3e9], [12.5e6, 3e9]] {
            for window in [1, 2, 16] {
                let (rate, lead) = simulate(&rates, window, 10_000);
                let share = rate / simulate(&rates[1..], window, 10_000).0;
                assert!(share > 0.97 && lead == 1, "{rates:?}, {window}: {share}, {lead}");
            }
        }
    }
}
