//! Files with several jobs.

use stoker_common::JobSpec;
use stoker_common::document::{Invalid, read, split};
use stoker_common::steps::{Need, link};

fn needs(source: &[u8]) -> Result<Vec<Vec<Need>>, Invalid> {
    let parts = split::<JobSpec>(source)?;
    let specs = parts.iter().map(|part| read(&part.source).map_err(|it| part.claim(it)));
    let specs: Vec<JobSpec> = specs.collect::<Result<_, _>>()?;
    link(&Vec::from_iter(&specs)).map_err(|(step, invalid)| parts[step].locate(invalid))
}

/// Job `n` is on line `2n + 1`.
fn file(jobs: &[&str]) -> Vec<u8> {
    let jobs = jobs.iter().map(|fields| format!("{{kind: cpu, command: x, {fields}}}"));
    jobs.collect::<Vec<_>>().join("\n---\n").into()
}

#[test]
fn a_file_is_divided_as_yaml_divides_it_however_it_is_saved() {
    let text = "%YAML 1.2\n# Two steps.\n---\nname: b\nkind: cpu\nneeds: a\ncommand: |\n  echo\n  ---\n\
                ...\n---\n# Nothing.\n--- {name: a, kind: cpu, command: x}\n---  # The end.\n\n";
    let windows = text.replace('\n', "\r\n");
    let wide = format!("\u{feff}{windows}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for source in [text.into(), format!("\u{feff}{windows}").into_bytes(), wide] {
        assert_eq!(needs(&source).unwrap(), [vec![Need::Step(1)], vec![]]);
    }
}

#[test]
fn a_name_in_the_file_comes_before_an_id_that_is_spelled_the_same() {
    let found = needs(&file(&["name: a000000001", "needs: [a000000001, a000000002]"])).unwrap();
    assert_eq!(found[1], [Need::Step(0), Need::Job("a000000002".parse().unwrap())]);
}

#[test]
fn a_mistake_has_its_line_and_its_cause() {
    let sweep = "name: a, outputs: m, matrix: {A: [1, 2]}";
    let cases: [(&[&str], _); 10] = [
        (&["name: a", "gpu: 1"], "line 3: gpu: unknown field"),
        (
            &["name: prepare", "needs: prepar"],
            "line 3: needs: no job in the file is named `prepar`; did you mean `prepare`?",
        ),
        (
            &["name: a", "name: b", "needs: 'a, b'"],
            "line 5: needs: no job in the file is named `a, b`; write several like",
        ),
        (&["name: a, needs: a"], "line 1: needs: a needs a, so none"),
        (
            &["needs: a", "name: a, needs: b", "name: b, needs: a"],
            "line 3: needs: a needs b needs a, so none",
        ),
        (
            &["name: a", "name: a", "needs: a"],
            "line 5: needs: several jobs in the file are named a",
        ),
        (&["key: k", "key: k"], "line 3: key: is also that of an earlier job"),
        (
            &["name: a, outputs: m", "name: b, outputs: ./m/", "needs: [a, b]"],
            "line 5: needs: a and b both have the output `./m/`",
        ),
        (&[sweep, "needs: a"], "line 3: needs: a is a sweep with no `rank`"),
        (&["name: a"; 33], "line 65: a file has at most 32 jobs"),
    ];
    for (jobs, expected) in cases {
        let said = needs(&file(jobs)).unwrap_err().to_string();
        assert!(said.starts_with(expected), "{said}");
    }
    let said = needs(b"kind: cpu\ncommand: x\n---\n\ncommand: x\n").unwrap_err().to_string();
    assert!(said.starts_with("line 5: model: is missing"), "{said}");
}

#[test]
fn the_most_jobs_may_each_need_all_before_them() {
    let job =
        |n| format!("name: j{n}, needs: {:?}", Vec::from_iter((0..n).map(|it| format!("j{it}"))));
    let jobs: Vec<_> = (0..32).rev().map(job).collect();
    assert_eq!(needs(&file(&Vec::from_iter(jobs.iter().map(|it| &**it)))).unwrap()[0].len(), 31);
}
