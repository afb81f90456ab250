<g:Gating-ML xmlns:g="http://www.isac-net.org/std/Gating-ML/v2.0/gating"
 xmlns:d="http://www.isac-net.org/std/Gating-ML/v2.0/datatypes">
<g:RectangleGate g:id="Bright"><g:dimension g:compensation-ref="uncompensated" g:min="20">
<d:fcs-dimension d:name="Er170Di"/></g:dimension></g:RectangleGate></g:Gating-ML>