"""Trees from DendroPy and from the two XML formats, NeXML and PhyloXML."""

from typing import Any
from xml.etree import ElementTree

from ou_pymc.errors import InputError
from ou_pymc.phylo.newick import ParsedTree, check_tip_count, parse_branch_length


def is_xml(text: str) -> bool:
    return text[:1000].lstrip().startswith("<")


def parse_xml(text: str) -> list[ParsedTree]:
    """Parse every tree in NeXML or PhyloXML text."""
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"the XML is damaged ({error}). Export the tree again.") from None
    match root.tag.rpartition("}")[2].lower():
        case "nexml":
            return _parse_nexml(root, text.lstrip())
        case "phyloxml":
            return [_parse_phyloxml(phylogeny) for phylogeny in root.iterfind("{*}phylogeny")]
        case other:
            raise InputError(f"this is XML of the kind <{other}>. Give NeXML, PhyloXML, Newick or NEXUS.")


def from_dendropy(tree: Any) -> ParsedTree:
    parsed = ParsedTree(tree.label or None, rooted=tree.is_rooted)
    index_by_node = {None: -1}
    for node in tree.preorder_node_iter():
        index_by_node[node] = parsed.add_node(index_by_node[node.parent_node])
        parsed.label[-1] = str((node.taxon.label if node.taxon else node.label) or "")
        parsed.length[-1] = node.edge.length
    return parsed


def _parse_nexml(root: ElementTree.Element, text: str) -> list[ParsedTree]:
    import dendropy

    for tree in root.iterfind("{*}trees/{*}tree"):
        edges = tree.findall("{*}edge")
        check_tip_count(len(edges) + 1 - len({edge.get("source") for edge in edges}))
        if invalid_edges := [edge.get("id") for edge in edges if "length" not in edge.attrib]:  # DendroPy would use 0
            raise InputError(f"the edge {invalid_edges[0]} has no length. Give a tree with lengths in units of time.")
    try:
        trees = dendropy.TreeList.get(data=text, schema="nexml")
    except Exception as error:  # DendroPy raises plain Exception
        raise InputError(f"the NeXML cannot be read ({error}). Export the tree again.") from None
    return [from_dendropy(tree) for tree in trees]


def _parse_phyloxml(phylogeny: ElementTree.Element) -> ParsedTree:
    rooted_flag = {"true": True, "false": False}.get(phylogeny.get("rooted", ""))
    parsed = ParsedTree(phylogeny.findtext("{*}name"), rooted=rooted_flag)
    stack = [(clade, -1) for clade in phylogeny.findall("{*}clade")]
    if len(stack) != 1:
        raise InputError(f"a phylogeny has {len(stack)} outermost clades where it needs one. Export it again.")
    while stack:
        clade, parent = stack.pop()
        node = parsed.add_node(parent)
        name = clade.findtext("{*}name") or clade.findtext("{*}taxonomy/{*}scientific_name") or ""
        parsed.label[node] = name.strip()
        if length := clade.findtext("{*}branch_length") or clade.get("branch_length"):
            parsed.length[node] = parse_branch_length(length.strip(), name)
        stack += [(child, node) for child in reversed(clade.findall("{*}clade"))]
    check_tip_count(len(parsed.parent) + 1 - len(set(parsed.parent)))
    return parsed
