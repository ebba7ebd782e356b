//! How a thread spends the time in which its call cannot move.

use std::time::{Duration, Instant};
use std::{hint, thread};

/// Polls between two looks at the clock, while spinning.
const SPINS_PER_LOOK: u32 = 64;

/// A peer that is running answers well within this.
const SPIN_FOR: Duration = Duration::from_micros(50);

/// Waking a sleeper takes tens of microseconds, which is small beside this.
const YIELD_FOR: Duration = Duration::from_millis(1);

pub(crate) enum Pause {
    None,
    Spin,
    Yield,
    Sleep,
}

/// How a short call waits for its peers before it joins the others in flight. It keeps the engine
/// meanwhile, so other threads wait for that.
pub(crate) struct Haste {
    /// `None` if it spins. A yield may last a whole time slice, so a call has only a few in all.
    yields_left: Option<u32>,
}

impl Haste {
    /// How often to look for one thing. Over a network, each look is a system call.
    #[inline]
    pub(crate) fn looks(&self, is_remote: bool) -> u32 {
        self.yields_left.map_or(if is_remote { 32 } else { 512 }, |left| left + 1)
    }

    /// Returns whether other threads have had the core meanwhile.
    #[inline]
    pub(crate) fn pause(&mut self) -> bool {
        let Some(left @ 1..) = &mut self.yields_left else {
            hint::spin_loop();
            return false;
        };
        *left -= 1;
        thread::yield_now();
        true
    }
}

/// Spins, then yields, then sleeps.
#[derive(Clone, Copy)]
pub(crate) struct Patience {
    spin_for: Duration,
    yield_for: Duration,
    polls: u32,
    since: Option<Instant>,
}

impl Patience {
    /// For a caller. When ranks outnumber cores, a spin only keeps the awaited peer from running.
    pub(crate) fn new(crowded: bool) -> Self {
        let spin_for = if crowded { Duration::ZERO } else { SPIN_FOR };
        Self { spin_for, yield_for: YIELD_FOR, polls: 0, since: None }
    }

    /// For a thread that competes with its own rank's computation.
    pub(crate) fn none() -> Self {
        Self { yield_for: Duration::ZERO, ..Self::new(true) }
    }

    #[inline]
    pub(crate) fn haste(&self) -> Haste {
        Haste { yields_left: self.spin_for.is_zero().then_some(8) }
    }

    /// After a poll that moved something.
    #[inline]
    pub(crate) fn reset(&mut self) -> Pause {
        (self.polls, self.since) = (0, None);
        Pause::None
    }

    /// After a poll that did not.
    #[inline]
    pub(crate) fn next(&mut self) -> Pause {
        if !self.spin_for.is_zero() && self.polls < SPINS_PER_LOOK {
            self.polls += 1;
            return Pause::Spin;
        }
        let now = Instant::now();
        let waited = now - *self.since.get_or_insert(now);
        if waited < self.spin_for {
            self.polls = 0;
            Pause::Spin
        } else if waited < self.yield_for {
            Pause::Yield
        } else {
            Pause::Sleep
        }
    }
}
