use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::{Isolation, Kind, Object};

fn namespace(name: &str, team: &str) -> Object {
    let labels = json!({"team": team, "podwire/tenant": team});
    Object::Namespace(serde_json::from_value(json!({"metadata": {"name": name, "labels": labels}})).unwrap())
}

fn pod(namespace: &str, name: &str, app: &str, last_byte: u8, phase: &str) -> Object {
    let document = json!({
        "metadata": {"namespace": namespace, "name": name, "uid": name, "labels": {"app": app}},
        "spec": {"containers": [{"ports": [{"name": "web", "containerPort": 80 + u16::from(last_byte)}]}]},
        "status": {"phase": phase, "podIP": format!("10.0.0.{last_byte}")},
    });
    Object::Pod(serde_json::from_value(document).unwrap())
}

fn policy(namespace: &str, name: &str, spec: Value) -> Object {
    Object::Policy(
        serde_json::from_value(json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec})).unwrap(),
    )
}

fn attachment(name: &str, last_byte: u8) -> Attachment {
    let pod = PodRef { namespace: "a".into(), name: name.into(), uid: Some(name.into()) };
    Attachment { link: name.into(), pod: Some(pod), addresses: vec![[10, 0, 0, last_byte].into()] }
}

fn contents(compiler: &Compiler) -> BTreeMap<SetId, BTreeSet<Member>> {
    compiler.sets().map(|set| (set, compiler.members(set).into_iter().collect())).collect()
}

/// The local pod `db`, which admits pods labelled `app=web`.
fn shop() -> Compiler {
    let mut compiler = Compiler::new(Isolation::NetworkPolicy);
    let from_web = json!({"ingress": [{"from": [{"podSelector": {"matchLabels": {"app": "web"}}}]}]});
    [namespace("a", "x"), pod("a", "db", "db", 2, "Running"), policy("a", "p", from_web)]
        .into_iter()
        .for_each(|it| compiler.put(it));
    compiler.attach(attachment("db", 2));
    compiler
}

fn admitted(compiler: &mut Compiler) -> usize {
    compiler.compile();
    contents(compiler).values().map(BTreeSet::len).sum()
}

#[test]
fn a_reused_address_inherits_no_right() {
    let mut compiler = shop();
    compiler.put(pod("a", "old", "web", 3, "Running"));
    assert_eq!(admitted(&mut compiler), 1);
    compiler.put(pod("a", "old", "web", 3, "Succeeded"));
    assert_eq!(admitted(&mut compiler), 0);

    // The API lags, and the node knows better.
    compiler.put(pod("a", "old", "web", 3, "Running"));
    compiler.put(pod("a", "new", "other", 9, "Pending"));
    compiler.attach(attachment("new", 3));
    assert_eq!(admitted(&mut compiler), 0);
}

#[test]
fn a_pod_stays_isolated_after_its_object_has_gone_and_one_never_seen_is_shut() {
    let mut compiler = shop();
    compiler.compile();
    compiler.replace(Kind::Pod, Vec::new());
    compiler.attach(attachment("unknown", 3));
    compiler.compile();
    let verdicts = |profile: &Profile| Vec::from_iter(profile.steps.iter().map(|step| step.allows));
    let profiles = Vec::from_iter(compiler.profiles().map(|(link, profile)| (link, verdicts(profile))));
    assert_eq!(profiles, [("db", vec![true, false]), ("unknown", vec![false])]);
}

#[test]
fn a_faulty_policy_isolates_and_leaves_the_others_working() {
    let mut compiler = shop();
    let block = json!([{"to": [{"ipBlock": {"cidr": "010.0.0.0/8"}}]}, {}]);
    compiler.put(policy("a", "odd", json!({"policyTypes": ["Egress"], "egress": block})));
    compiler.compile();
    assert_eq!(Vec::from_iter(compiler.profiles().map(|(_, profile)| profile.steps.len())), [1, 2]);
    let fault = compiler.world().policies().find_map(|policy| policy.fault.clone()).unwrap();
    assert!(fault.starts_with("spec.egress[0].to[0].ipBlock.cidr: \"010.0.0.0/8\""), "{fault}");
}

fn objects() -> impl Strategy<Value = Object> {
    let one_of = |words: &'static [&'static str]| proptest::sample::select(words);
    let (space, word) = (|| one_of(&["a", "b"]), || one_of(&["x", "y", "z"]));
    let spec = |app: &str, team: &str| {
        let peers = json!([{"podSelector": {"matchLabels": {"app": app}}}, {"namespaceSelector": {"matchLabels": {"team": team}}}]);
        json!({"ingress": [{"from": peers}], "egress": [{"to": peers, "ports": [{"port": "web"}]}]})
    };
    prop_oneof![
        (space(), word()).prop_map(|(name, team)| namespace(name, team)),
        (space(), word(), word(), 2..6u8).prop_map(|(space, name, app, byte)| pod(space, name, app, byte, "Running")),
        (space(), word(), word(), word()).prop_map(move |(space, name, app, team)| policy(
            space,
            name,
            spec(app, team)
        )),
    ]
}

proptest! {
    #[test]
    fn changes_add_up_to_the_members(steps in prop::collection::vec((objects(), 0..8u8), 0..60)) {
        let (mut compiler, mut filter) = (Compiler::new(Isolation::Multitenant), BTreeMap::<_, BTreeSet<_>>::new());
        for (object, action) in steps {
            match action {
                0 => compiler.remove(object.kind(), object.meta()),
                1 => compiler.retain_attachments(|it| *it.link != *object.meta().name),
                2 | 3 => compiler.attach(attachment(&object.meta().name, action)),
                _ => compiler.put(object),
            }
            for (set, Changes { removed, added }) in compiler.compile() {
                let members = filter.get_mut(&set).unwrap();
                prop_assert!(removed.iter().all(|it| members.remove(it)) && added.iter().all(|it| members.insert(*it)));
            }
            let wanted = contents(&compiler);
            filter = wanted.iter().map(|(set, members)| (*set, filter.remove(set).unwrap_or(members.clone()))).collect();
            prop_assert_eq!(&filter, &wanted);
        }
    }
}
