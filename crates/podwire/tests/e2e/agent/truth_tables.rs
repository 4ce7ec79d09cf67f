//! What each kind of policy must allow among four pods: `a` on one node and `b` on the other, in namespaces `x` and `y`.

/// A connection between two pods, each written as in `xa`.
pub struct Flow<'a> {
    pub from: &'a str,
    pub to: &'a str,
    /// As in `81/TCP`.
    pub port: &'a str,
    pub is_ipv4: bool,
}

/// What it shows, the specs of policies in namespace `x`, and what they allow.
pub type Table = (&'static str, &'static [&'static str], fn(&Flow) -> bool);

/// Pods `a` name 81/TCP `svc`, and pods `b` 82/TCP. `$XB` stands for that pod's IPv4 address.
pub const TABLES: &[Table] = &[
    ("isolation is by pod and direction, and replies pass", &["{podSelector: {matchLabels: {app: a}}}"], |it| {
        it.to != "xa"
    }),
    (
        "policies add up",
        &[
            "{podSelector: {}}",
            "{podSelector: {}, ingress: [{ports: [{port: 81}]}]}",
            "{podSelector: {}, ingress: [{from: [{podSelector: {}}]}]}",
        ],
        |it| it.to.starts_with('y') || it.port == "81/TCP" || it.from.starts_with('x'),
    ),
    (
        "both ends must allow",
        &[
            "{podSelector: {}, ingress: [{ports: [{port: 81}, {port: 82}]}], egress: [{ports: [{port: 82}, {port: 81, protocol: UDP}]}]}",
        ],
        |it| (it.from.starts_with('y') || it.port != "81/TCP") && (it.to.starts_with('y') || it.port != "81/UDP"),
    ),
    (
        "no rule allows nothing, and an empty one everything",
        &["{podSelector: {}, policyTypes: [Ingress, Egress], ingress: [{from: []}]}"],
        |it| it.from.starts_with('y'),
    ),
    (
        "rules of an unlisted type are ignored",
        &["{podSelector: {}, policyTypes: [Egress], ingress: [], egress: [{to: [{podSelector: {}}]}]}"],
        |it| it.from.starts_with('y') || it.to.starts_with('x'),
    ),
    (
        "selectors in one peer are ANDed",
        &[
            "{podSelector: {}, ingress: [{from: [{namespaceSelector: {matchLabels: {team: 'y'}}, podSelector: {matchLabels: {app: b}}}]}]}",
        ],
        |it| it.to.starts_with('y') || it.from == "yb",
    ),
    (
        "peers are ORed",
        &[
            "{podSelector: {}, ingress: [{from: [{namespaceSelector: {matchLabels: {team: 'y'}}}, {podSelector: {matchLabels: {app: b}}}]}]}",
        ],
        |it| it.to.starts_with('y') || it.from != "xa",
    ),
    (
        "peers pair with their own rule's ports",
        &[
            "{podSelector: {}, ingress: [{from: [{podSelector: {}}], ports: [{port: 81}]}, {from: [{namespaceSelector: {}}], ports: [{port: 82}]}]}",
        ],
        |it| it.to.starts_with('y') || it.port == "82/TCP" || it.port == "81/TCP" && it.from.starts_with('x'),
    ),
    (
        "NotIn and DoesNotExist match what lacks the key",
        &[
            "{podSelector: {matchExpressions: [{key: none, operator: DoesNotExist}]}, ingress: [{from: [{podSelector: {matchExpressions: [{key: none, operator: NotIn, values: [a]}]}}]}]}",
        ],
        |it| it.to.starts_with('y') || it.from.starts_with('x'),
    ),
    (
        "except narrows its own block, in its own family",
        &[
            "{podSelector: {}, ingress: [{from: [{ipBlock: {cidr: 0.0.0.0/0, except: [$XB/32]}}]}, {from: [{ipBlock: {cidr: $XB/32}}], ports: [{port: 82}]}]}",
        ],
        |it| it.to.starts_with('y') || it.is_ipv4 && (it.from != "xb" || it.port == "82/TCP"),
    ),
    ("endPort is inclusive", &["{podSelector: {}, ingress: [{ports: [{port: 80, endPort: 81}]}]}"], |it| {
        it.to.starts_with('y') || it.port == "81/TCP"
    }),
    ("a protocol alone is all its ports", &["{podSelector: {}, ingress: [{ports: [{protocol: UDP}]}]}"], |it| {
        it.to.starts_with('y') || it.port == "81/UDP"
    }),
    (
        "a name is resolved on each server",
        &["{podSelector: {}, ingress: [{ports: [{port: svc}, {port: none}]}], egress: [{ports: [{port: svc}]}]}"],
        |it| {
            it.from.starts_with('y') && it.to.starts_with('y')
                || it.port == if it.to.ends_with('a') { "81/TCP" } else { "82/TCP" }
        },
    ),
];
