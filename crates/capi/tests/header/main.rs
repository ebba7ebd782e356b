//! The committed header is the one that the sources give.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::path::Path;
use std::{env, fs};

fn generate(root: &Path) -> String {
    let mut config = cbindgen::Config::from_file(root.join("tests/header/cbindgen.toml")).unwrap();
    let preamble = include_str!("preamble.h")
        .replace("@MAJOR@", env!("CARGO_PKG_VERSION_MAJOR"))
        .replace("@MINOR@", env!("CARGO_PKG_VERSION_MINOR"))
        .replace("@PATCH@", env!("CARGO_PKG_VERSION_PATCH"));
    config.after_includes = Some(preamble.trim_end().to_owned());
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let mut header = Vec::new();
    builder.generate().unwrap().write(&mut header);
    String::from_utf8(header).unwrap()
}

#[test]
fn the_header_is_up_to_date() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (path, fresh) = (root.join("include/infiniccl/infiniccl.h"), generate(root));
    if env::var_os("ICCL_UPDATE_HEADER").is_some() {
        fs::write(&path, &fresh).unwrap();
    }
    assert!(
        fs::read_to_string(&path).unwrap() == fresh,
        "{} is stale; run `ICCL_UPDATE_HEADER=1 cargo test -p iccl-capi --test header`",
        path.display()
    );
}
