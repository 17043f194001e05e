//! Each folder of the core and of the binary imports only the folders before it, so there is no import cycle.

use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

const CORE: &str =
    "text protocol relation ddl apply statement restart drift schema tablesync verify cutover group";
const BINARY: &str = "report pg privilege catalog load state source schema ddl drift apply tablesync unsent options check subscription verify daemon cutover group cli";

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => path.extension().filter(|&it| it == "rs").map(|_| path.to_owned()).into_iter().collect(),
    }
}

/// The top-level modules that a file names. `depth` is the number of `super::` that lead from it to the crate's root.
fn imports(text: &str, depth: usize) -> Vec<String> {
    let code: Vec<&str> = text
        .split("#[cfg(test)]")
        .next()
        .unwrap()
        .lines()
        .filter(|line| !line.trim().starts_with("//"))
        .collect();
    let path = Regex::new(&format!(r"(?:crate::|(?:super::){{{depth}}})(\w+|\{{[^;]*\}})")).unwrap();
    // Within braces, only the first name of each path is a top-level module.
    let (rest_of_path, name) =
        (Regex::new(r"::(\w+|\{[^}]*\})").unwrap(), Regex::new(r"\b[a-z_]+\b").unwrap());
    let code = code.join("\n");
    let lists = path.captures_iter(&code).map(|found| rest_of_path.replace_all(&found[1], "").into_owned());
    lists
        .flat_map(|list| name.find_iter(&list).map(|it| it.as_str().to_owned()).collect::<Vec<_>>())
        .collect()
}

fn assert_order(root: &str, order: &str) {
    let (root, order) = (Path::new(env!("CARGO_MANIFEST_DIR")).join(root), Vec::from_iter(order.split(' ')));
    for file in sources(&root) {
        let module = file.strip_prefix(&root).unwrap().with_extension("");
        let names: Vec<&str> =
            module.iter().map(|name| name.to_str().unwrap()).filter(|&name| name != "mod").collect();
        if matches!(names[..], ["main" | "lib"]) {
            continue;
        }
        let place = order
            .iter()
            .position(|&it| it == names[0])
            .unwrap_or_else(|| panic!("{} has no place in the order", names[0]));
        for import in imports(&fs::read_to_string(&file).unwrap(), names.len()) {
            assert!(
                order[..=place].contains(&&*import),
                "{} imports {import}, which comes later",
                file.display()
            );
        }
    }
}

#[test]
fn the_cores_folders_import_only_earlier_ones() {
    assert_order("../pgbraid-core/src", CORE);
}

#[test]
fn the_binarys_folders_import_only_earlier_ones() {
    assert_order("src", BINARY);
}

#[test]
fn every_way_of_naming_a_folder_is_seen() {
    let text = "use crate::{a, b::{c, d}, Lsn};\nuse super::e;\nuse super::super::f::g;\n// crate::h\nfn i() { crate::j::k() }";
    assert_eq!(imports(text, 2), ["a", "b", "f", "j"]);
}

#[test]
fn the_architecture_page_lists_the_folders_in_this_order() {
    let page = include_str!("../../../docs/architecture.md");
    let rows = Regex::new(r"(?m)^\| `(\w+)(?:/|\.rs)` \|").unwrap();
    let listed: Vec<&str> = rows.captures_iter(page).map(|row| row.get(1).unwrap().as_str()).collect();
    assert_eq!(listed.join(" "), format!("{CORE} {BINARY}"));
}
