//! Slurm's lists of hosts.

/// The first host of a list such as `n[01-04,7],login`.
pub(super) fn first_host(list: &str) -> Option<String> {
    let (mut host, mut rest) = (String::new(), list);
    loop {
        let end = rest.find([',', '[']).unwrap_or(rest.len());
        host += &rest[..end];
        let Some(bracket) = rest[end..].strip_prefix('[') else {
            return Some(host).filter(|host| !host.is_empty());
        };
        let (ranges, after) = bracket.split_once(']')?;
        host += ranges.split([',', '-']).next().filter(|first| !first.is_empty())?;
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_host_keeps_its_padding_and_every_bracket() {
        for (list, first) in [
            ("solo", Some("solo")),
            ("a-1,b-2", Some("a-1")),
            ("n[01-04,7],login", Some("n01")),
            ("rack[2,5]-n[007-009].ib,x[1]", Some("rack2-n007.ib")),
            ("n[1", None),
            ("n[]", None),
            (",a", None),
        ] {
            assert_eq!(first_host(list).as_deref(), first, "{list}");
        }
    }
}
