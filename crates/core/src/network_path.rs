//! The round-trip time and the bandwidth between nodes, and the sizes that follow from them.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::transport::Credits;

/// About what a message costs in system calls and wake-ups, beyond its time on the network.
const OVERHEAD_US: u64 = 10;

/// The bounds of [`NetworkPath::step_bytes`], within which a wrong measurement costs little.
const STEP_BYTES: RangeInclusive<u64> = 16 << 10..=4 << 20;

/// The least bandwidth that the credits allow for. A short probe sees neither past TCP's slow start
/// nor the other links, and credits that are not needed cost only memory.
const MIN_CREDITED_MBIT_PER_S: u32 = 25_000;

/// The path between nodes. Paths are ordered by their round-trip times.
///
/// It prints in the form that [`Self::parse`] reads, such as `20ms,1Gbit`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub struct NetworkPath {
    round_trip_us: u32,
    mbit_per_s: u32,
}

impl NetworkPath {
    /// What stands in for a path that has not been measured.
    pub const ASSUMED: Self = Self { round_trip_us: 20, mbit_per_s: 10_000 };

    /// A measured path. Both figures keep two significant digits.
    pub fn new(round_trip: Duration, bytes_per_second: u64) -> Self {
        let round = |value: u128| {
            let value = u32::try_from(value).unwrap_or(u32::MAX).max(1);
            value - value % 10_u32.pow(value.ilog10().saturating_sub(1))
        };
        Self {
            round_trip_us: round(round_trip.as_micros()),
            mbit_per_s: round((bytes_per_second / 125_000).into()),
        }
    }

    /// Reads a time in `us` or `ms`, a comma, and a rate in `Mbit` or `Gbit` a second.
    pub fn parse(text: &str) -> Option<Self> {
        let read = |text: &str, units: [&str; 2]| {
            let digits = text.trim_end_matches(char::is_alphabetic);
            let unit =
                units.iter().position(|it| it.eq_ignore_ascii_case(&text[digits.len()..]))?;
            digits.parse::<u32>().ok()?.checked_mul([1, 1000][unit]).filter(|&value| value > 0)
        };
        let (time, rate) = text.split_once(',')?;
        Some(Self {
            round_trip_us: read(time.trim(), ["us", "ms"])?,
            mbit_per_s: read(rate.trim(), ["Mbit", "Gbit"])?,
        })
    }

    /// The bytes that the path moves within the latency of one message, as a power of two. An
    /// algorithm that saves a step is worth sending this much more.
    pub fn step_bytes(self) -> usize {
        let latency_us = u64::from(self.round_trip_us) / 2 + OVERHEAD_US;
        let bytes = latency_us * u64::from(self.mbit_per_s) / 8;
        bytes.clamp(*STEP_BYTES.start(), *STEP_BYTES.end()).next_power_of_two() as usize
    }

    /// The credits that keep the path full, as far as their cap allows.
    pub fn credits(self) -> Credits {
        let mbit_per_s = self.mbit_per_s.max(MIN_CREDITED_MBIT_PER_S);
        let bytes = u64::from(self.round_trip_us) * u64::from(mbit_per_s) / 8;
        Credits::holding(bytes.try_into().unwrap_or(usize::MAX))
    }
}

impl fmt::Display for NetworkPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_units = |value: u32, [small, large]: [&str; 2]| match value % 1000 {
            0 => format!("{}{large}", value / 1000),
            _ => format!("{value}{small}"),
        };
        let time = in_units(self.round_trip_us, ["us", "ms"]);
        write!(f, "{time},{}", in_units(self.mbit_per_s, ["Mbit", "Gbit"]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_measurement_is_rounded_and_what_is_printed_can_be_read() {
        for (round_trip, bytes_per_second, printed) in [
            (Duration::from_micros(20_345), 119_000_000, "20ms,950Mbit"),
            (Duration::from_micros(7), 3_200_000_000, "7us,25Gbit"),
            (Duration::ZERO, 0, "1us,1Mbit"),
            (Duration::MAX, u64::MAX, "4200000ms,4200000Gbit"),
        ] {
            let path = NetworkPath::new(round_trip, bytes_per_second);
            assert_eq!(path.to_string(), printed);
            assert_eq!(NetworkPath::parse(printed), Some(path));
        }
        for text in ["20ms", "20,1Gbit", "0us,1Gbit", "1.5ms,1Gbit", "1Gbit,1ms", "9999999ms,1Gbit"]
        {
            assert_eq!(NetworkPath::parse(text), None, "{text}");
        }
    }

    #[test]
    fn the_sizes_follow_the_path_within_their_bounds() {
        for (text, step_kib, credit_mib) in [
            ("20us,10Gbit", 32, 1),
            ("1us,1Mbit", 16, 1),
            ("500us,1Gbit", 32, 2),
            ("500us,100Gbit", 4096, 8),
            // A bandwidth that was underestimated leaves the credits alone.
            ("20ms,1Mbit", 16, 32),
            ("20ms,1Gbit", 2048, 32),
            ("4200000ms,4200000Gbit", 4096, 32),
        ] {
            let path = NetworkPath::parse(text).unwrap();
            let sizes = (path.step_bytes() >> 10, path.credits().bytes() >> 20);
            assert_eq!(sizes, (step_kib, credit_mib), "{text}");
        }
    }
}
