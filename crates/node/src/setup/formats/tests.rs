use serde_json::json;

use super::*;

/// Also checks that merging again changes nothing.
#[track_caller]
fn merged(format: Format, text: &str, earlier: &[Wish], present: &[Wish]) -> String {
    let once = format.merge(Some(text), Wishes { earlier, present }).unwrap().unwrap();
    assert_eq!(format.merge(Some(&once), Wishes { earlier: present, present }).unwrap().unwrap(), once);
    once
}

#[test]
fn json_keeps_other_keys_and_items_and_loses_what_we_no_longer_want() {
    let text =
        "{\r\n\t\"z\": {\"a\":1.50},\r\n\t\"debug\": true,\r\n\t\"mtu\": 9,\r\n\t\"dns\": [\"theirs\", \"old\"]\r\n}";
    let earlier = [Wish::key("debug", true), Wish::key("mtu", 1), Wish::item("dns", json!("old"))];
    let present = [Wish::item("dns", json!("new")), Wish::item("log-opts", json!({"a": "b"}))];
    let expected = "{\r\n\t\"z\": {\"a\":1.50},\r\n\t\"mtu\": 9,\r\n\t\"dns\": [\"theirs\",\"new\"],\r\n\t\"log-opts\": {\"a\":\"b\"}\r\n}\r\n";
    assert_eq!(merged(Format::Json, text, &earlier, &present), expected);
}

#[test]
fn each_version_of_containerds_file_gets_its_own_table() {
    let wishes = [Wish::key("bin_dir", "/b")];
    let third = "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.cni]\n";
    for (text, expected) in [
        ("", "version = 2\n\n[plugins.\"io.containerd.grpc.v1.cri\".cni]\nbin_dir = \"/b\"\n"),
        ("root = 'x' # mine\n", "root = 'x' # mine\n\n[plugins.cri.cni]\nbin_dir = \"/b\"\n"),
        (&format!("{third}  bin_dir = '/a' # why\n"), &format!("{third}  bin_dir = \"/b\" # why\n")),
        (
            &format!("{third}bin_dir = ''\nbin_dirs = ['/a']\n"),
            &format!("{third}bin_dir = ''\nbin_dirs = [\"/b\", '/a']\n"),
        ),
    ] {
        assert_eq!(merged(Format::Containerd, text, &[], &wishes), expected);
    }
}

#[test]
fn the_kubelets_file_keeps_its_comments_and_its_own_taints() {
    let text = "# mine\nregisterWithTaints:\n- key: a\n  effect: NoSchedule\n\n# why\nlogging:\n  port: 1\nport: 2\n";
    let wishes =
        [Wish::key("port", 3), Wish::key("hairpinMode", "none"), Wish::item("registerWithTaints", json!({"key": "b"}))];
    let taints = r#"[{"effect":"NoSchedule","key":"a"},{"key":"b"}]"#;
    let expected =
        format!("# mine\nregisterWithTaints: {taints}\n\n# why\nlogging:\n  port: 1\nport: 3\nhairpinMode: none\n");
    assert_eq!(merged(Format::Kubelet, text, &[], &wishes), expected);
    let indented = Format::Kubelet.merge(Some("  port: 2\n"), Wishes { earlier: &[], present: &wishes });
    assert!(indented.unwrap_err().contains("too unusual"));
}

#[test]
fn a_flag_that_we_own_appears_once() {
    let wishes = [Wish::key("a", true), Wish::key("dir", "/x y/100%$")];
    let text = "command:\n  - manager\n  - --a=false\n  - --b=1 # why\n  - '--a'\nimage: x\n";
    let expected = "command:\n  - manager\n  - --b=1 # why\n  - --a=true\nimage: x\n";
    assert_eq!(merged(Format::StaticPod, text, &[], &wishes[..1]), expected);

    let command = exec_start(
        "[Service]\nExecStart=/old\nExecStart=\nExecStart=/bin/d --dir /a \\\n --a=false \"--c=%n x\" $MORE\n",
    );
    let drop_in = Format::DropIn.merge(command.as_deref(), Wishes { earlier: &[], present: &wishes }).unwrap().unwrap();
    assert!(drop_in.ends_with("\nExecStart=/bin/d \"--c=%n x\" $MORE --a=true \"--dir=/x y/100%%$$\"\n"), "{drop_in}");
}
