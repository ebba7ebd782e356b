//! The counts of what a transport has moved, and of what the CPU has copied on the way.

/// All are in bytes.
#[derive(Default)]
pub(super) struct Counters {
    /// Payloads.
    pub sent: u64,
    pub received: u64,
    /// The payloads that were read straight from or into the caller's buffers.
    pub zero_copy: u64,
    /// Every copy of a payload by the transport, and of a collective's chunk by the engine.
    pub copied: u64,
    /// The packets in both directions, with their headers. A provider may copy each once more.
    pub in_packets: u64,
    /// What this rank has read through each of its adapters.
    pub read_by_adapter: Vec<u64>,
}

impl Counters {
    /// `registrations` has the numbers of the regions that were registered, and of those that failed.
    pub(super) fn log(&self, rank: usize, registrations: [u64; 2]) {
        let Self { sent, received, zero_copy, copied, in_packets, read_by_adapter } = self;
        let [registrations, failed_registrations] = registrations;
        tracing::info!(
            rank,
            sent,
            received,
            zero_copy,
            copied,
            in_packets,
            registrations,
            failed_registrations,
            ?read_by_adapter,
            "closed libfabric"
        );
    }
}
