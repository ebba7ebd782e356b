//! NCCL's own variables, which only the drop-in `libnccl.so.2` follows.
//!
//! Each affects only the rank that reads it, so that this rank can still join ranks that follow
//! none. As in NCCL, a value that has no meaning is ignored.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::NameList;
use crate::settings::Env;

static ARE_FOLLOWED: AtomicBool = AtomicBool::new(false);

/// Makes this copy of the library follow NCCL's variables. The drop-in calls it before anything
/// else. Another copy in the same process, such as `libinfiniccl`, is not affected.
pub fn follow_nccl_variables() {
    ARE_FOLLOWED.store(true, Ordering::Release);
}

/// An environment, as NCCL reads it.
pub struct NcclVariables<'a>(pub Env<'a>);

/// The value of `NCCL_DEBUG`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NcclDebug {
    /// `VERSION`.
    Version,
    /// `WARN`.
    Warn,
    /// `INFO`, or `ABORT`.
    Info,
    /// `TRACE`.
    Trace,
}

/// The value of `NCCL_SOCKET_FAMILY`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketFamily {
    /// `AF_INET`.
    Ipv4,
    /// `AF_INET6`.
    Ipv6,
}

impl SocketFamily {
    /// Whether `ip` is of this family.
    pub fn includes(self, ip: IpAddr) -> bool {
        ip.is_ipv4() == (self == Self::Ipv4)
    }
}

impl NcclVariables<'_> {
    /// The process's variables in the drop-in, and none elsewhere.
    pub fn followed() -> Self {
        Self(if Self::are_followed() { Env::process() } else { Env::of(&[]) })
    }

    /// Whether this copy of the library is the drop-in.
    pub fn are_followed() -> bool {
        ARE_FOLLOWED.load(Ordering::Acquire)
    }

    /// `NCCL_DEBUG`.
    pub fn debug(&self) -> Option<NcclDebug> {
        let levels = [
            ("VERSION", NcclDebug::Version),
            ("WARN", NcclDebug::Warn),
            ("INFO", NcclDebug::Info),
            ("ABORT", NcclDebug::Info),
            ("TRACE", NcclDebug::Trace),
        ];
        self.0.choice("NCCL_DEBUG", &levels).ok()?
    }

    /// `NCCL_DEBUG_FILE`, with `%h` and `%p` replaced. It counts from `NCCL_DEBUG=WARN`.
    pub fn debug_file(&self, hostname: &str, pid: u32) -> Option<String> {
        self.debug().filter(|&level| level >= NcclDebug::Warn)?;
        let (host, pid) = (hostname.split('.').next()?.replace(['%', '/'], "-"), pid.to_string());
        let expand = |part: &str| part.replace("%h", &host).replace("%p", &pid);
        Some(Vec::from_iter(self.0.get("NCCL_DEBUG_FILE")?.split("%%").map(expand)).join("%"))
    }

    /// `NCCL_SOCKET_FAMILY`.
    pub fn socket_family(&self) -> Option<SocketFamily> {
        let families = [("AF_INET", SocketFamily::Ipv4), ("AF_INET6", SocketFamily::Ipv6)];
        self.0.choice("NCCL_SOCKET_FAMILY", &families).ok()?
    }

    /// Whether `NCCL_IB_DISABLE` or `NCCL_NET` asks for sockets in place of RDMA.
    pub fn disables_rdma(&self) -> bool {
        let is_nonzero = |text: String| text.parse::<i64>().is_ok_and(|number| number != 0);
        self.0.get("NCCL_IB_DISABLE").is_some_and(is_nonzero)
            || self.0.get("NCCL_NET").is_some_and(|net| net.eq_ignore_ascii_case("Socket"))
    }

    /// Whether `NCCL_IB_HCA`, whose entries are `NAME[:PORT]`, allows `port` of `adapter`.
    pub fn allows_port(&self, adapter: &str, port: &str) -> bool {
        let text = self.0.get("NCCL_IB_HCA").unwrap_or_default();
        let list = NameList::new(&text);
        let matches = |entry: &str| {
            let mut fields = entry.split(':');
            fields.next().is_some_and(|name| list.matches(name, adapter))
                && fields.next().is_none_or(|named| named.is_empty() || named == port)
        };
        list.entries().next().is_none() || list.entries().any(matches) != list.excludes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_debug_file_is_named_as_nccl_names_it() {
        for (level, pattern, expected) in [
            ("info", "/logs/%h.%p", Some("/logs/node-1.42")),
            ("WARN", "%%p %%%p %x", Some("%p %42 %x")),
            ("VERSION", "log", None),
            ("loud", "log", None),
            ("TRACE", "", None),
        ] {
            let env = [("NCCL_DEBUG", level), ("NCCL_DEBUG_FILE", pattern)];
            let file = NcclVariables(Env::of(&env)).debug_file("node-1.example.org", 42);
            assert_eq!(file.as_deref(), expected, "{level} {pattern}");
        }
    }

    #[test]
    fn either_variable_disables_rdma() {
        for (name, value, expected) in [
            ("NCCL_IB_DISABLE", "1", true),
            ("NCCL_IB_DISABLE", "0", false),
            ("NCCL_IB_DISABLE", "yes", false),
            ("NCCL_NET", "socket", true),
            ("NCCL_NET", "IB", false),
        ] {
            let disables = NcclVariables(Env::of(&[(name, value)])).disables_rdma();
            assert_eq!(disables, expected, "{name}={value}");
        }
    }

    #[test]
    fn adapters_are_chosen_by_name_and_port() {
        let ports = [("mlx5_1", "1"), ("mlx5_1", "2"), ("mlx5_10", "1"), ("irdma0", "1")];
        for (list, expected) in [
            ("", [true; 4]),
            ("mlx5_1", [true, true, true, false]),
            ("=mlx5_1:2,irdma0", [false, true, false, true]),
            ("^mlx5", [false, false, false, true]),
            ("^=mlx5_1:1", [false, true, true, true]),
        ] {
            let env = [("NCCL_IB_HCA", list)];
            let allows = |(adapter, port)| NcclVariables(Env::of(&env)).allows_port(adapter, port);
            assert_eq!(ports.map(allows), expected, "{list}");
        }
    }
}
