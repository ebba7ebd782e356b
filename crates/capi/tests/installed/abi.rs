//! The installed library against `abi.txt`, the list of all that compiled programs rely on.

use std::collections::BTreeSet;
use std::process::Command;
use std::{env, fs};

use tempfile::NamedTempFile;

use crate::prefix::{PREFIX, Program, in_repository, plain_flags, succeed};

const HEADING: &str = "\
# The C ABI on 64-bit Linux. A line never changes or goes, but a struct that starts with
# `struct_size` may grow. To add lines: ICCL_UPDATE_HEADER=1 cargo test -p iccl-capi --test installed abi
";

/// Splits a declaration into its type and its name.
fn typed(declaration: &str) -> (&str, &str) {
    let declaration = declaration.trim().split('[').next().unwrap();
    let name = declaration.rfind([' ', '*']).map_or(declaration.len(), |at| at + 1);
    (declaration[..name].trim_end(), &declaration[name..])
}

/// The header's own declarations, each on one line and without its semicolon.
fn declarations(header: &str) -> Vec<String> {
    let preprocessed = succeed(Command::new("cc").args(["-E", "-P", header]));
    let (mut all, mut depth) = (vec![String::new()], 0);
    for character in Vec::from_iter(preprocessed.split_whitespace()).join(" ").chars() {
        depth += i32::from(character == '{') - i32::from(character == '}');
        match character {
            ';' if depth == 0 => all.push(String::new()),
            _ => all.last_mut().unwrap().push(character),
        }
    }
    all.iter().filter(|it| it.contains("infiniccl")).map(|it| it.trim().to_owned()).collect()
}

/// Statements that print the facts of one declaration.
fn printers(declaration: &str) -> Vec<String> {
    let print = |fact: String, values: &str| format!("printf(\"{fact}\\n\"{values});");
    let Some((body, name)) = declaration.split_once('{').and_then(|it| it.1.rsplit_once("} "))
    else {
        let Some((head, parameters)) = declaration.trim_end_matches(')').split_once('(') else {
            let (meaning, name) = typed(declaration.trim_start_matches("typedef "));
            return vec![print(format!("type {name}: {meaning}"), "")];
        };
        let (result, name) = typed(head);
        let types = Vec::from_iter(parameters.split(',').map(|it| typed(it).0)).join(", ");
        return vec![print(format!("function {name}({types}): {result}"), "")];
    };
    if declaration.starts_with("typedef enum") {
        // The counts grow with their enums.
        let names = body.split(',').map(|it| it.split('=').next().unwrap().trim());
        let names = names.filter(|it| !it.starts_with("infinicclNum"));
        return names
            .map(|it| print(format!("enum {name}.{it} = %d"), &format!(", {it}")))
            .collect();
    }
    let field = |(kind, field)| {
        let values = format!(", offsetof({name}, {field}), sizeof((({name} *)0)->{field})");
        print(format!("field {name}.{field}: {kind} at %zu, %zu bytes"), &values)
    };
    let size = print(format!("struct {name}: %zu bytes"), &format!(", sizeof({name})"));
    let fields = body.split(';').filter(|it| !it.trim().is_empty()).map(typed).map(field);
    fields.chain([size]).collect()
}

fn facts() -> BTreeSet<String> {
    let header = PREFIX.join("include/infiniccl/infiniccl.h");
    let mut statements: Vec<_> =
        declarations(header.to_str().unwrap()).iter().flat_map(|it| printers(it)).collect();
    for name in [
        "UNIQUE_ID_BYTES",
        "SPLIT_NOCOLOR",
        "SHRINK_DEFAULT",
        "SHRINK_ABORT",
        "MEMBER_HANDLE_BYTES",
        "ANY_SOURCE",
        "ANY_TAG",
    ] {
        statements
            .push(format!("printf(\"constant INFINICCL_{name} = %d\\n\", INFINICCL_{name});"));
    }
    let source = NamedTempFile::with_suffix(".c").unwrap();
    let includes = "#include <infiniccl/infiniccl.h>\n#include <stdio.h>";
    fs::write(&source, format!("{includes}\nint main(void) {{\n{}\n}}\n", statements.join("\n")))
        .unwrap();
    let program = Program::build(source.path(), &plain_flags());
    succeed(&mut Command::new(program.path())).lines().map(String::from).collect()
}

#[test]
fn the_header_has_what_is_listed_and_the_library_exports_just_that() {
    let (path, facts) = (in_repository("crates/capi/abi.txt"), facts());
    let text = fs::read_to_string(&path).unwrap();
    let listed: BTreeSet<_> =
        text.lines().filter(|it| !it.starts_with('#')).map(String::from).collect();
    let broken: Vec<_> = listed.difference(&facts).collect();
    assert!(broken.is_empty(), "programs that are already compiled rely on {broken:#?}");
    if env::var_os("ICCL_UPDATE_HEADER").is_some() {
        fs::write(&path, facts.iter().fold(HEADING.to_owned(), |text, fact| text + fact + "\n"))
            .unwrap();
    } else {
        assert_eq!(
            Vec::from_iter(facts.difference(&listed)),
            [""; 0],
            "abi.txt says how to add these"
        );
    }

    let library = PREFIX.join("lib/libinfiniccl.so");
    let symbols = succeed(Command::new("nm").args(["-D", "--defined-only"]).arg(library));
    let exported: BTreeSet<_> =
        symbols.lines().filter_map(|line| line.rsplit(' ').next()).collect();
    let functions =
        facts.iter().filter_map(|fact| fact.strip_prefix("function ")?.split('(').next());
    assert_eq!(exported, functions.collect());
}
